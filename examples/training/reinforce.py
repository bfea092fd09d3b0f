"""Generate, train, update: a policy gradient teaches a small model to answer in few words.

The engine samples, transformers and PyTorch compute the gradient, and the new weights go back without a restart.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from radixlm import Engine

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "What colour is the sky?"]
NUM_ROUNDS, NUM_SAMPLES, MAX_TOKENS = 5, 8, 24


def score(model, prompt, answers):
    """The log-probability of each answer."""
    rows = [torch.tensor(prompt + answer) for answer in answers]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    targets = tokens[:, len(prompt) :]
    logits = model(tokens[:, :-1], logits_to_keep=targets.shape[1]).logits
    logprobs = logits.log_softmax(-1).gather(2, targets[..., None])[..., 0]
    return torch.stack([row[: len(answer)].sum() for row, answer in zip(logprobs, answers, strict=True)])


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    model.to("cuda" if torch.cuda.is_available() else "cpu").model.layers[-4:].requires_grad_(True)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), lr=5e-4)

    with Engine(model_path=MODEL, max_total_tokens=4096, random_seed=0) as engine:
        for step in range(NUM_ROUNDS):
            lengths = []
            for prompt in prompts:
                results = engine.generate(
                    input_ids=prompt, sampling_params={"n": NUM_SAMPLES, "max_new_tokens": MAX_TOKENS}
                )
                answers = [result["output_ids"] for result in results]
                lengths += map(len, answers)
                rewards = -torch.tensor(lengths[-NUM_SAMPLES:], dtype=torch.float32, device=model.device)
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
                (-advantages * score(model, prompt, answers)).mean().backward()
            version = results[0]["meta_info"]["weight_version"]
            print(
                f"weights {version}: {sum(lengths) / len(lengths):.1f} tokens an answer, as in {results[0]['text']!r}"
            )

            optimizer.step()
            optimizer.zero_grad()
            success, message = engine.update_weights_from_tensor(trained.items(), weight_version=str(step + 1))
            if not success:
                raise SystemExit(message)


if __name__ == "__main__":
    main()
