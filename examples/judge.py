"""Judges an essay on several criteria at once, then merges the judgements into a grade."""

import radixlm as sgl

CRITERIA = ["clarity", "evidence", "style"]
ESSAY = (
    "Cities should plant more trees. Their shade cools the streets in summer, their roots soak up storm water, "
    "and people walk more where there is green. Few things that a council buys do so much for so little."
)


@sgl.function
def judge(s, essay):
    s += sgl.system("You are a teacher who marks essays.")
    s += sgl.user("Read this essay.\n\n" + essay)
    s += sgl.assistant("I have read it.")

    forks = s.fork(len(CRITERIA))  # they run at the same time, and share the essay's KV cache
    for fork, criterion in zip(forks, CRITERIA, strict=True):
        fork += sgl.user(f"Judge its {criterion} in one sentence.")
        fork += sgl.assistant(sgl.gen("judgement", max_tokens=32, stop="\n"))
    forks.join()

    with s.user():
        for criterion, judgement in zip(CRITERIA, s["judgement"], strict=True):
            s += f"On {criterion}: " + judgement + "\n"
        s += "Given these judgements, grade the essay from A to D."
    s += sgl.assistant("Grade:" + sgl.select("grade", [" A", " B", " C", " D"]))


def main(backend):
    state = judge.run(ESSAY, temperature=0, backend=backend)
    for criterion, judgement in zip(CRITERIA, state["judgement"], strict=True):
        print(f"{criterion}: {judgement}")
    print(f"grade:{state['grade']}")
    return state


if __name__ == "__main__":
    from backend import from_command_line

    main(from_command_line())
