"""verl's own trainer code as a client of a real store. Only the model and the generator are ours."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("verl.protocol", reason="verl is in .venv-verl, which `scripts/setup --tests` makes")

import numpy as np
import ray
import torch
import verl
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict
from verl.protocol import BatchData, DataProto
from verl.trainer.ppo.v1 import PPOTrainerSync
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync
from verl.utils import tensordict_utils
from verl.utils.transferqueue_utils import tqbridge

import transfer_queue as tq

GROUP = 3  # trajectories per prompt
RANKS = 2
TEMPERATURE = 0.5


@pytest.fixture(scope="module")
def config():
    """verl's default configuration, and a store started from it as verl starts one."""
    config = OmegaConf.load(Path(verl.__file__).parent / "trainer/config/_generated_ppo_trainer.yaml")
    OmegaConf.set_struct(config, True)
    config.transfer_queue.enable = True
    config.transfer_queue.backend.SimpleStorage.num_data_storage_units = 2
    config.algorithm.adv_estimator = "grpo"
    config.actor_rollout_ref.actor.ppo_mini_batch_size = 4
    config.actor_rollout_ref.rollout.merge_with({"n": GROUP, "temperature": TEMPERATURE, "calculate_log_probs": False})
    ray.init(address="local", num_cpus=4, include_dashboard=False)
    try:
        tq.init(config.transfer_queue)
        yield config
        tq.close()
    finally:
        ray.shutdown()


@pytest.fixture(autouse=True)
def empty_store(config):
    yield
    for partition in tq.get_client().get_partition_list():
        tq.get_client().clear_partition(partition)


def trajectory(prompt, member):
    """What a rollout writes for one member of a prompt's group. The member's reward is its number."""
    prompt_ids = torch.arange(2 + prompt % 3) + 10 * prompt
    response_ids = torch.arange(1 + (prompt + member) % 4) + 1000 * (member + 1)
    input_ids = torch.cat([prompt_ids, response_ids])
    scores = torch.zeros(len(response_ids))
    scores[-1] = member
    return {
        "uid": f"prompt{prompt}",
        "prompts": prompt_ids,
        "responses": response_ids,
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),
        "position_ids": torch.arange(len(input_ids)),
        "response_mask": torch.ones_like(response_ids),
        "loss_mask": torch.ones_like(response_ids),
        "rm_scores": scores,
        "rollout_log_probs": -torch.ones(len(response_ids)),
        "num_turns": 2,
        "raw_prompt": [{"role": "user", "content": f"question {prompt}"}],
        "extra_fields": {"reward_extra_info": {"correct": member > 0}},
    }


def trajectory_at(key):
    uid, member, _ = key.split("_")
    return trajectory(int(uid.removeprefix("prompt")), int(member))


async def roll_out(prompt, step, edit=dict):
    """One tagged one-row put per member, all at once, between two changes of the prompt's status."""
    uid = f"prompt{prompt}"

    async def write(member):
        row = edit(trajectory(prompt, member))
        tag = {"status": "success", "seq_len": len(row["input_ids"]), "global_steps": step, "min_global_steps": None}
        fields = tensordict_utils.list_of_dict_to_tensordict([row])
        await tq.async_kv_batch_put(keys=[f"{uid}_{member}_0"], fields=fields, tags=[tag], partition_id="train")

    await tq.async_kv_put(key=uid, partition_id="train", tag={"status": "running"})
    await asyncio.gather(*map(write, range(GROUP)))
    await tq.async_kv_put(key=uid, partition_id="train", tag={"status": "finished"})


def generate(batch):
    async def everything():
        await asyncio.gather(*(roll_out(prompt, batch["global_steps"]) for prompt in batch["index"]))

    asyncio.run(everything())


def prompt_batch(prompts, step):
    columns = {"uid": [f"prompt{prompt}" for prompt in prompts], "index": list(prompts)}
    return tensordict_utils.get_tensordict(columns, {"global_steps": step})


def put_group(prompt, step, edit=dict):
    tq.kv_put(f"prompt{prompt}", "train", tag={"is_prompt": True, "status": "pending", "global_steps": step})
    asyncio.run(roll_out(prompt, step, edit))


def keys_of(prompts):
    return sorted(f"prompt{prompt}_{member}_0" for prompt in prompts for member in range(GROUP))


def replay_buffer(kind=ReplayBuffer, max_staleness=None, **options):
    mode = "sync" if kind is ReplayBuffer else "colocate_async"
    return kind(mode, OmegaConf.create(), max_staleness, "drop", OmegaConf.create(), poll_interval=0.01, **options)


def make_trainer(config, mode, **parts):
    """verl's trainer without the constructor, which would load models."""
    trainer = object.__new__(PPOTrainerSync)
    settings = {"config": config, "trainer_mode": mode, "use_critic": False, "global_steps": 1}
    vars(trainer).update(settings, tokenizer=SimpleNamespace(eos_token_id=0), **parts)
    return trainer


def log_probs(input_ids, temperature):
    return -input_ids.float() / 4096 / temperature


class Policy:
    def compute_log_prob(self, batch):
        @tqbridge()
        def forward(data):
            scores = log_probs(data["input_ids"], data["temperature"])
            return tensordict_utils.get_tensordict({"log_probs": scores, "entropy": -scores}, {"rows": len(data)})

        return forward(batch)


class PolicyGroup:
    """Splits a batch over Ray actors and joins their answers, with verl's own dispatch."""

    def __init__(self):
        self._dispatch_info = {"actor": list(range(RANKS))}
        # The actors can't import this file.
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        self.ranks = [ray.remote(num_cpus=0)(Policy).remote() for _ in range(RANKS)]

    def compute_log_prob(self, batch):
        calls = [rank.compute_log_prob.remote(part) for rank, part in zip(self.ranks, BatchData(batch).chunk(RANKS))]
        self.last_answer = BatchData(ray.get(calls)).concat()
        return self.last_answer


def check_trained_rows(batch):
    fields = ["input_ids", "old_log_probs", "advantages", "raw_prompt", "optional_and_absent"]
    data = tq.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=fields)
    assert data["input_ids"].offsets().diff().tolist() == [tag["seq_len"] for tag in batch.tags]
    for row, (key, tag) in enumerate(zip(batch.keys, batch.tags)):
        if tag.get("is_padding"):
            assert data["advantages"][row].tolist() == [0]
            continue
        written = trajectory_at(key)
        length = len(written["responses"])
        assert torch.equal(data["input_ids"][row], written["input_ids"])
        assert torch.equal(data["old_log_probs"][row], log_probs(written["input_ids"], TEMPERATURE)[-length - 1 : -1])
        # A group's rewards are 0, 1 and 2: mean 1, standard deviation 1.
        advantage = written["rm_scores"].sum().item() - 1
        assert data["advantages"][row].tolist() == pytest.approx([advantage] * length, abs=1e-4)
        assert data.get("raw_prompt").tolist()[row] == written["raw_prompt"]


def test_trainer_steps_give_each_row_its_own_log_probs_and_advantages(config):
    policy, buffer = PolicyGroup(), replay_buffer()
    with ThreadPoolExecutor(1) as pool:
        rollouts = []
        generator = SimpleNamespace(generate_sequences=lambda batch: rollouts.append(pool.submit(generate, batch)))
        trainer = make_trainer(config, "sync", actor_rollout_wg=policy, agent_loop_manager=generator)
        # Three prompts make nine rows, which verl pads to twelve.
        for step, prompts in enumerate([range(4), range(4, 7), range(7, 15)], start=1):
            trainer.global_steps = step
            trainer._submit_batch_to_rollout(prompt_batch(prompts, step))
            batch, _ = buffer.sample(global_steps=step, partition_id="train", batch_size=len(prompts))
            rollouts.pop().result()
            assert sorted(batch.keys) == keys_of(prompts)

            batch = trainer._balance_batch(batch, {})
            batch = trainer._compute_old_log_prob(batch, {})
            assert policy.last_answer.keys == batch.keys
            assert policy.last_answer.extra_info == {"rows": [len(batch) // RANKS] * RANKS}
            batch = trainer._compute_advantage(batch, {})

            assert len(batch) % 12 == 0
            assert {"input_ids", "old_log_probs", "advantages"} <= set(batch.fields)
            assert {tag["global_steps"] for tag in batch.tags} == {step}
            check_trained_rows(batch)
            tq.kv_clear(keys=batch.keys, partition_id=batch.partition_id)
            assert tq.kv_list() == {"train": {}}


def test_the_bridge_serves_a_coroutine_and_keeps_the_tags():
    @tqbridge()
    async def count_tokens(data):
        assert set(data.keys()) == {"responses", "uid", "bonus"}
        assert isinstance(data.get("uid"), NonTensorStack)
        return TensorDict({"tokens": data["responses"].offsets().diff() + data["bonus"]}, len(data))

    put_group(0, step=1)
    batch, _ = replay_buffer().sample(global_steps=1, partition_id="train", batch_size=1)
    batch.fields, batch.extra_info = ["responses", "uid"], {"bonus": 100}
    answer = asyncio.run(count_tokens(batch))

    assert (answer.keys, answer.tags, answer.fields) == (batch.keys, batch.tags, ["responses", "tokens", "uid"])
    expected = [100 + len(trajectory_at(key)["responses"]) for key in batch.keys]
    assert tq.kv_batch_get_by_meta(answer, "tokens")["tokens"].tolist() == expected
    assert tq.kv_list("train") == {"train": dict(zip(batch.keys, batch.tags))}


def test_the_buffer_replaces_stale_failed_and_uninformative_groups():
    fresh = iter(range(10, 20))

    def refill(count):
        for _ in range(count):
            put_group(next(fresh), step=5)

    put_group(0, step=1)
    put_group(1, step=5)
    tq.kv_put("prompt1", "train", tag={"status": "failure"})
    put_group(2, step=5, edit=lambda row: row | {"rm_scores": 0 * row["rm_scores"]})
    put_group(3, step=5)
    buffer = replay_buffer(ReplayBufferAsync, max_staleness=2, refill_fn=refill, filter_groups_metric="reward")
    batch, metrics = buffer.sample(global_steps=5, partition_id="train", batch_size=4)

    assert sorted(batch.keys) == sorted(tq.kv_list("train")["train"]) == keys_of([3, 10, 11, 12])
    for reason in ("off_policy", "rollout_failure", "filter_groups"):
        assert metrics[f"training/{reason}/evicted_samples"] == 1


def test_a_resumed_trainer_generates_its_unfinished_prompts_again(config, tmp_path):
    trainer = make_trainer(config, "colocate_async", agent_loop_manager=SimpleNamespace(generate_sequences=len))
    trainer._submit_batch_to_rollout(prompt_batch(range(3), step=1))
    asyncio.run(roll_out(0, step=1))
    tq.save_checkpoint(str(tmp_path / "transfer_queue"), metadata={"global_steps": 1})
    tq.get_client().clear_partition("train")

    tq.load_checkpoint(str(tmp_path / "transfer_queue"))
    trainer.global_steps, trainer.agent_loop_manager.generate_sequences = 2, generate
    assert trainer._reissue_inflight_prompts() == 2
    batch, _ = replay_buffer(ReplayBufferAsync).sample(global_steps=2, partition_id="train", batch_size=3)

    steps = {key: tag["global_steps"] for key, tag in zip(batch.keys, batch.tags)}
    assert steps == dict.fromkeys(keys_of([0]), 1) | dict.fromkeys(keys_of([1, 2]), 2)
    responses = tq.kv_batch_get(batch.keys, "train", "responses")["responses"]
    assert [row.tolist() for row in responses] == [trajectory_at(key)["responses"].tolist() for key in batch.keys]


@pytest.mark.parametrize("keys", [["prompt0_0_0"], ["prompt0_2_0", "prompt1_0_0"], keys_of([0, 1])])
def test_multimodal_position_ids_are_ragged_on_their_length(keys):
    for prompt in (0, 1):
        put_group(prompt, step=1, edit=lambda row: row | {"position_ids": row["position_ids"].expand(4, -1)})
    data = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=["input_ids", "position_ids"])
    positions = torch.cat([trajectory_at(key)["position_ids"] for key in keys])
    assert torch.equal(data["position_ids"].offsets(), data["input_ids"].offsets())
    assert torch.equal(data["position_ids"].values(), positions.expand(4, -1))


@pytest.mark.parametrize("lengths", [(10, 10), (10, 7), (3, 3)])
def test_position_ids_whose_ragged_axis_verl_has_set_keep_their_rows(lengths):
    rows = [torch.randint(100, (4, length)) for length in lengths]
    columns = [tensordict_utils.nested_tensor_from_tensor_list(rows)]
    if len(set(lengths)) == 1:
        columns.append(torch.nested.as_nested_tensor(rows, layout=torch.jagged))
    for column in columns:
        data = TensorDict({"position_ids": column}, [2])
        tensordict_utils.maybe_fix_3d_position_ids(data)
        got = tq.kv_batch_get_by_meta(tq.kv_batch_put(["a", "b"], "train", data))
        assert [row.tolist() for row in got["position_ids"].unbind()] == [row.tolist() for row in rows]


@pytest.mark.parametrize("with_tensors", [True, False])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_data_proto_comes_back_and_can_be_changed_and_put_again(rows, with_tensors):
    proto = DataProto.from_dict(
        tensors={"ids": torch.arange(4 * rows).view(rows, 4), "reward": torch.ones(rows)} if with_tensors else None,
        non_tensors={"source": ["same"] * rows, "truth": [{"answer": (row, None)} for row in range(rows)]},
        meta_info={"temperature": 0.7, "lengths": list(range(rows)), "stop": {"eos": [1, 2]}},
    )
    client = tq.get_client()
    for _ in range(2):
        read = client.get_data(client.put(proto, partition_id="protos"), layout="auto")
        if not with_tensors:
            read["filler"] = torch.zeros(rows)  # from_tensordict takes the batch size from a tensor
        back = DataProto.from_tensordict(read)
        assert back.meta_info == proto.meta_info
        assert back.non_tensor_batch.keys() == proto.non_tensor_batch.keys()
        assert all(np.array_equal(back.non_tensor_batch[name], a) for name, a in proto.non_tensor_batch.items())
        if with_tensors:
            assert set(back.batch.keys()) == set(proto.batch.keys())
            assert all(torch.equal(back.batch[name], column) for name, column in proto.batch.items())
            proto.batch["ids"] += 1
            proto.batch["values"] = torch.zeros(rows, 2)
        else:
            assert list(back.batch.keys()) == ["filler"]
        proto.non_tensor_batch["source"][0] = "changed"
        proto.meta_info["temperature"] = 1.0
