"""An agent that uses tools. It can only name a tool that exists, and only pass it arguments that it can take."""

import radixlm as sgl

HEIGHTS = {"Everest": 8849, "Kilimanjaro": 5895, "Fuji": 3776}
TOOLS = {  # a regex for the arguments, and the function
    "height": ("|".join(HEIGHTS), lambda mountain: HEIGHTS[mountain]),
    "subtract": (r"[1-9][0-9]{0,4}, [1-9][0-9]{0,4}", lambda a, b: int(a) - int(b)),
}
LESSON = """Answer with the tools height(mountain) and subtract(a, b), then finish.

Question: How much higher is Kilimanjaro than Fuji?
Action: height(Kilimanjaro) = 5895
Action: height(Fuji) = 3776
Action: subtract(5895, 3776) = 2119
Action: finish(2119)

"""
MAX_STEPS = 4


@sgl.function
def agent(s, question):
    s += LESSON + "Question: " + question + "\n"
    for _ in range(MAX_STEPS):
        s += "Action:" + sgl.select("tool", [f" {name}" for name in (*TOOLS, "finish")]) + "("
        if (name := s["tool"].strip()) == "finish":
            break
        pattern, tool = TOOLS[name]
        s += sgl.gen("arguments", regex=pattern)
        s += f") = {tool(*s['arguments'].split(', '))}\n"
    else:
        s += "Action: finish("
    s += sgl.gen("answer", regex=r"-?[0-9]{1,5}\)")
    return int(s["answer"].removesuffix(")"))


def main(backend):
    state = agent.run("How much higher is Everest than Fuji?", temperature=0, backend=backend)
    print(state.text().removeprefix(LESSON))
    return state


if __name__ == "__main__":
    from backend import from_command_line

    main(from_command_line())
