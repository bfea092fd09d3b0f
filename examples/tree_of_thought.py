"""Tree of thought: propose several next steps, have the model rate each, and go on from the best."""

import radixlm as sgl

PROBLEM = "A shop sells pens at 3 dollars and pads at 5. What do 4 pens and 2 pads cost?"
DEPTH, NUM_PROPOSALS, BEAM_WIDTH = 2, 3, 2


def rate(path):
    """Ask on a side branch, so that the question stays out of the path."""
    (aside,) = path.fork(1)
    aside += "Is this step correct and useful? Answer:" + sgl.select("verdict", [" yes", " no"])
    return aside


def confidence(aside):
    yes, no = aside.get_meta_info("verdict")["normalized_prompt_logprobs"]
    return yes - no


@sgl.function
def solve(s, problem):
    s += sgl.user(problem + " Think step by step.")
    s += sgl.assistant_begin()
    beam = [s]
    for depth in range(1, DEPTH + 1):
        paths = [path for parent in beam for path in parent.fork(NUM_PROPOSALS)]
        for path in paths:
            path += f"Step {depth}:" + sgl.gen("step", max_tokens=32, stop="\n", temperature=0.8) + "\n"
        ratings = {path: rate(path) for path in paths}
        beam = sorted(paths, key=lambda path: confidence(ratings[path]), reverse=True)[:BEAM_WIDTH]
    best = beam[0]
    best += "So the cost in dollars is " + sgl.gen_int("answer", max_tokens=4, temperature=0) + sgl.assistant_end()
    return best


def main(backend):
    best = solve.run(PROBLEM, backend=backend).ret_value
    print(best.messages()[-1]["content"])
    return best


if __name__ == "__main__":
    from backend import from_command_line

    main(from_command_line())
