"""Asynchronous GRPO on distilgpt2, on CPU: it learns to use words that begin with "s". See docs/tutorial.md."""

import argparse
import contextlib
import os
import re
import signal
from typing import Any

import ray
import torch
from tensordict import TensorDict
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import transfer_queue as tq

MODEL = "distilbert/distilgpt2"
PROMPTS = ["Today I saw", "The kitchen was", "My friend likes", "We walked past"]  # three tokens each
NEW_TOKENS = 6
GROUP = 8  # completions of one prompt
BATCH = 4 * GROUP
MAX_BYTES = 8000  # about two batches
SAMPLES, WEIGHTS = "samples", "weights"


def load_policy() -> tuple[Any, Any, list[torch.nn.Parameter]]:
    """The tokenizer, the model, and the parameters that learn: only the last block's, to keep it cheap."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    return AutoTokenizer.from_pretrained(MODEL), model, list(model.transformer.h[-1].requires_grad_().parameters())


def score(text: str) -> float:
    return len(set(re.findall(r" (s[a-z]{2,})", text))) / NEW_TOKENS


class Rollout:
    def run(self, groups: int) -> None:
        tq.init()
        client, (tokenizer, model, learned) = tq.get_client(), load_policy()
        tq.kv_wait("policy", WEIGHTS)
        for group in range(groups):
            policy = tq.kv_batch_get("policy", WEIGHTS)
            vector_to_parameters(policy["parameters"][0], learned)
            prompt = tokenizer([PROMPTS[group % len(PROMPTS)]] * GROUP, return_tensors="pt").input_ids
            tokens, log_probs = self.generate(model, prompt)
            texts = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
            rows = TensorDict({"tokens": tokens, "log_probs": log_probs, "text": texts}, [GROUP])
            tags = [{"version": int(policy["version"]), "group": group}] * GROUP
            tq.kv_batch_put([f"{group}-{n}" for n in range(GROUP)], SAMPLES, rows, tags)  # waits while it is full
        client.seal(SAMPLES)

    @staticmethod
    @torch.no_grad()
    def generate(model: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        new, cache, log_probs = tokens, None, []
        for _ in range(NEW_TOKENS):
            output = model(new, past_key_values=cache, logits_to_keep=1)
            choices, cache = output.logits[:, -1].log_softmax(-1), output.past_key_values
            new = torch.multinomial(choices.exp(), 1)
            tokens = torch.cat([tokens, new], 1)
            log_probs.append(choices.gather(1, new))
        return tokens, torch.cat(log_probs, 1)


class Reward:
    def run(self, die_at: int | None) -> None:
        tq.init()
        client = tq.get_client()
        with contextlib.suppress(tq.EndOfStream):
            while True:
                # The trainer may clear stale rows while they are being scored.
                with (
                    contextlib.suppress(tq.StorageKeyNotFoundError),
                    client.consume(["text"], GROUP, SAMPLES, "reward") as (batch, meta),
                ):
                    if die_at is not None and (group := meta.custom_meta[0]["group"]) >= die_at:
                        print(f"killed while holding group {group}", flush=True)
                        os.kill(os.getpid(), signal.SIGKILL)
                    rewards = torch.tensor([score(text) for text in batch["text"]])
                    client.put(TensorDict({"reward": rewards}, [GROUP]), meta)


class Trainer:
    def run(self, max_lag: int) -> list[float]:
        tq.init()
        client, (_, model, learned) = tq.get_client(), load_policy()
        optimizer, means = torch.optim.Adam(learned, lr=5e-4), list[float]()
        self.publish(learned, version := 0)
        with contextlib.suppress(tq.EndOfStream):
            while True:
                tq.kv_clear(partition_id=SAMPLES, where={"version": {"<": version - max_lag}})
                fields, fresh = ["tokens", "log_probs", "reward", "text"], {"version": {">=": version - max_lag}}
                with client.consume(fields, BATCH, SAMPLES, "train", where=fresh) as (batch, meta):
                    optimizer.zero_grad()
                    self.loss(model, batch).backward()
                    optimizer.step()
                    self.publish(learned, version + 1)
                means.append(float(batch["reward"].mean()))
                lag = version - min(tag["version"] for tag in meta.custom_meta)
                groups = [tag["group"] for tag in meta.custom_meta[::GROUP]]
                text = batch["text"][0]
                print(f"step {version}: reward {means[-1]:.2f}, lag {lag}, groups {groups}, {text!r}", flush=True)
                version += 1
        return means

    @staticmethod
    def publish(learned: list[torch.nn.Parameter], version: int) -> None:
        tq.kv_put("policy", WEIGHTS, {"parameters": parameters_to_vector(learned), "version": torch.tensor(version)})

    @staticmethod
    def loss(model: Any, batch: TensorDict) -> torch.Tensor:
        """A completion's advantage is its reward beside its group's. The clipped ratio allows for the lag."""
        rewards, tokens = batch["reward"].view(-1, GROUP), batch["tokens"]
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        choices = model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits.log_softmax(-1)
        ratio = (choices.gather(2, tokens[:, -NEW_TOKENS:, None]).squeeze(2) - batch["log_probs"]).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=160, help="how many to generate (default: 160)")
    parser.add_argument("--max-lag", type=int, default=1, help="how many versions old a sample may be (default: 1)")
    parser.add_argument("--kill-at", type=int, metavar="GROUP", help="kill a reward worker once it gets this far")
    options = parser.parse_args()

    ray.init(include_dashboard=False)
    whole_groups = tq.GRPOGroupNSampler(n_samples_per_prompt=GROUP)
    tq.init({"controller": {"samplers": {"reward": whole_groups, "train": whole_groups}}, "client": {"layout": "auto"}})
    tq.get_client().configure_partition(SAMPLES, max_bytes=MAX_BYTES, clear_when_consumed_by=["reward", "train"])

    actors: list[Any] = [ray.remote(stage).remote() for stage in (Rollout, Trainer, Reward, Reward)]
    rollout, trainer, reward, spare = actors
    at_risk = spare.run.remote(options.kill_at)
    stages = [trainer.run.remote(options.max_lag), rollout.run.remote(options.groups), reward.run.remote(None)]
    means, *_ = ray.get(stages)
    try:
        ray.get(at_risk)
    except ray.exceptions.RayActorError:
        print("a reward worker died, and the other took over")
    first, last = torch.tensor(means[:5]).mean(), torch.tensor(means[-5:]).mean()
    print(f"{len(means)} steps; mean reward {first:.2f} in the first five, {last:.2f} in the last five")
    tq.close()


if __name__ == "__main__":
    main()
