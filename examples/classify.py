"""Few-shot classification. The examples are computed once for the whole batch, and `select` picks a label."""

import radixlm as sgl

EXAMPLES = [
    ("The soup was cold and the waiter was rude.", "negative"),
    ("Best pizza I have had in years!", "positive"),
    ("We waited an hour, and then they lost our order.", "negative"),
    ("Friendly staff and a lovely garden.", "positive"),
]
REVIEWS = ["Wonderful food, we will be back.", "Dirty tables and stale bread.", "A perfect evening."]


@sgl.function
def classify(s, review):
    for text, label in EXAMPLES:
        s += f"Review: {text}\nSentiment: {label}\n\n"
    s += "Review: " + review + "\nSentiment:" + sgl.select("label", [" positive", " negative"])


def main(backend):
    states = classify.run_batch([{"review": review} for review in REVIEWS], backend=backend)
    labels = [state["label"].strip() for state in states]
    for review, label in zip(REVIEWS, labels, strict=True):
        print(f"{label}: {review}")
    return labels


if __name__ == "__main__":
    from backend import from_command_line

    main(from_command_line())
