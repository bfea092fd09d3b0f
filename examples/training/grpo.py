"""GRPO teaches a small model to answer correctly and in few words. The trainer and the engine share one device.

The engine samples a group of answers to each question, transformers and PyTorch compute the gradient, and the new
weights go back to the engine without a restart.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from radixlm import Engine

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Spain": "Madrid", "Peru": "Lima"}
MAX_TOKENS, CLIP = 16, 0.2


def reward(result, capital):
    return (capital in result["text"]) * (1 - len(result["output_ids"]) / (2 * MAX_TOKENS))


def pad(rows, device):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def learn_from_group(model, prompt, results, rewards):
    """Add one group's gradient. Returns how far the engine's logprob of each token is from the trainer's."""
    answers, device = [result["output_ids"] for result in results], model.device
    tokens = pad([prompt + answer for answer in answers], device)
    targets, mask = tokens[:, len(prompt) :], pad([[True] * len(answer) for answer in answers], device)
    logits = model(tokens[:, :-1], logits_to_keep=targets.shape[1]).logits
    logprobs = logits.log_softmax(-1).gather(2, targets[..., None])[..., 0]
    sampled = pad([[entry[0] for entry in result["meta_info"]["output_token_logprobs"]] for result in results], device)

    rewards = torch.tensor(rewards, device=device)
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    ratios = (logprobs - sampled).where(mask, 0).exp()
    objective = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    (-(objective * mask).sum(1) / mask.sum(1)).mean().backward()
    return (logprobs.detach() - sampled)[mask].abs()


@torch.no_grad()
def take_step(optimizer, masters, parameters):
    for master, parameter in zip(masters, parameters, strict=True):
        master.grad, parameter.grad = parameter.grad, None
    optimizer.step()
    for master, parameter in zip(masters, parameters, strict=True):
        parameter.copy_(master.bfloat16())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--questions", type=int, default=2, help="in each step")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--trained-layers", type=int, default=4, help="the last so many; the others stay frozen")
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    options = parser.parse_args()

    tokenizer, countries = AutoTokenizer.from_pretrained(options.model), list(CAPITALS)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    model.to(options.device).model.layers[-options.trained_layers :].requires_grad_(True)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    # The optimizer keeps float32 master weights. The trainer and the engine both compute with their bfloat16 rounding.
    masters = [parameter.detach().clone() for parameter in trained.values()]
    optimizer = torch.optim.Adam(masters, lr=options.learning_rate)
    params = {"n": options.group_size, "max_new_tokens": MAX_TOKENS}

    with Engine(model_path=options.model, device=options.device, max_total_tokens=4096, random_seed=0) as engine:
        for step in range(options.steps):
            rewards, gaps = [], []
            for index in range(step * options.questions, (step + 1) * options.questions):
                country = countries[index % len(countries)]
                chat = [{"role": "user", "content": f"What is the capital of {country}?"}]
                prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
                results = engine.generate(input_ids=prompt, sampling_params=params, return_logprob=True)
                rewards += [reward(result, CAPITALS[country]) for result in results]
                gaps.append(learn_from_group(model, prompt, results, rewards[-len(results) :]))
            gap, version = torch.cat(gaps), results[0]["meta_info"]["weight_version"]
            print(
                f"weights {version}: reward {sum(rewards) / len(rewards):.2f}, logprobs differ by {gap.mean():.1e} "
                f"on average and {gap.max():.1e} at most; {results[0]['text']!r}"
            )

            take_step(optimizer, masters, list(trained.values()))
            success, message = engine.update_weights_from_tensor(trained, weight_version=str(step + 1))
            if not success:
                raise SystemExit(message)


if __name__ == "__main__":
    main()
