"""A conversation of several turns, printed as it is written."""

import radixlm as sgl

QUESTIONS = ["What is the capital of France?", "Name one thing to see there."]


@sgl.function
def chat(s, questions):
    s += sgl.system("You are a travel guide. Answer in one sentence.")
    for turn, question in enumerate(questions):
        s += sgl.user(question)
        s += sgl.assistant(sgl.gen(f"answer_{turn}", max_tokens=40))


def main(backend):
    state = chat.run(QUESTIONS, temperature=0, stream=True, backend=backend)
    for turn, question in enumerate(QUESTIONS):
        print(f"> {question}")
        for piece in state.text_iter(f"answer_{turn}"):
            print(piece, end="", flush=True)
        print()
    return state


if __name__ == "__main__":
    from backend import from_command_line

    main(from_command_line())
