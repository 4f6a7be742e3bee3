"""Tests the Python SDK from inside a guest, in a copy of tests/reference/llama. Its last line is `ok`."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import fthost
from fthost import Example, InvalidError, Rollout, Run, SoftExample, Trainer
from fthost import budget, load_config, losses, plan, run_exp, wait_any

SAVES = Path("saves/python")
CONFIG = load_config("train.yaml") | {"output_dir": SAVES / "run", "overwrite_output_dir": True}
NEW_ADAPTER = CONFIG | {"adapter_name_or_path": None}
EXPECTED = json.loads(Path("expected.json").read_text())


def example(row: dict[str, list[int]]) -> Example:
    return Example(row["input_ids"], [float(label != -100) for label in row["labels"]])


BATCH = [example(row) for row in json.loads(Path("batch.json").read_text())]
PAIRS = [(example(pair["chosen"]), example(pair["rejected"])) for pair in EXPECTED["dpo"]["pairs"]]


def near(found: float | None, expected: float, tolerance: float = 1e-5) -> None:
    assert found is not None and abs(found - expected) <= tolerance, f"{found} is not {expected} ± {tolerance}"


@dataclass
class Caught:
    error: Any = None


@contextmanager
def raises(
    says: str, index: int | None = None, reason: str = "bad-argument", kind: type[fthost.Error] = InvalidError
) -> Iterator[Caught]:
    caught = Caught()
    try:
        yield caught
    except kind as error:
        assert says in error.message == str(error), error
        assert (error.reason, error.index) == (reason, index), error.details
        caught.error = error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def written(name: str, text: str) -> Path:
    SAVES.mkdir(parents=True, exist_ok=True)
    (SAVES / name).write_text(text)
    return SAVES / name


def pending_norm(trainer: Trainer) -> float:
    return trainer.optim_step(learning_rate=0)


def test_the_standard_library_imports_at_run_time() -> None:
    import statistics

    assert statistics.median([3, 1, 2]) == 2
    assert datetime.strptime("2024-02-29", "%Y-%m-%d").day == 29
    assert "é".encode("cp437") == b"\x82"


def test_config_files_read_as_the_host_reads_them() -> None:
    path = written("a.yaml", "rate: 1e-4\neval: no\nday: 2025-01-01\nrank: 8\nbf16: true\nnone:\nall: [q, '1']")
    expected = {"rate": 1e-4, "eval": "no", "day": "2025-01-01", "rank": 8, "bf16": True, "none": None}
    assert load_config(path) == expected | {"all": ["q", "1"]}
    assert load_config(written("a.json", json.dumps(expected, indent="\t"))) == expected
    with raises("given twice", reason="bad-config"):
        load_config(written("a.yaml", "seed: 1\nseed: 2"))
    with raises("not a mapping", reason="bad-config"):
        load_config(written("a.yaml", "- seed"))
    with raises("absent.yaml", reason="bad-file"):
        load_config("absent.yaml")


def test_run_exp_matches_llama_factory() -> None:
    planned, report = plan(CONFIG), run_exp(args=CONFIG, callbacks=[])
    assert planned.fits and planned.planned_bytes == planned.details["planned_bytes"] == report.planned_bytes
    assert (report.steps, report.eval_loss, report.output_dir) == (6, None, str(SAVES / "run"))
    steps = EXPECTED["llamafactory"]["steps"]
    near(report.train_loss, sum(step["loss"] for step in steps) / 6, 5e-4)
    near(report.details["log_history"][-1]["loss"], steps[-1]["loss"], 5e-4)
    assert budget().limit_bytes >= budget().peak_bytes >= report.planned_bytes
    assert budget().details["devices"][0]["held_bytes"] == 0


def test_resolved_paths_reach_the_host() -> None:
    here = Path(__file__).resolve().parent
    paths = {"model_name_or_path": here / "model", "output_dir": here / SAVES / "new"}
    assert run_exp(CONFIG | paths | {"max_steps": 1}).output_dir == str(SAVES / "new")
    with raises("--dir /absent/model", reason="not-granted", kind=fthost.DeniedError):
        plan(CONFIG | {"model_name_or_path": Path("/absent/model")})


def test_run_exp_without_args_reads_the_command_line() -> None:
    sys.argv[1:] = ["train.yaml", "max_steps=2", f"output_dir={SAVES}/argv", "overwrite_output_dir=true", "seed=null"]
    assert run_exp().steps == 2
    del sys.argv[1:]
    with raises("CONFIG"):
        run_exp()


def test_refusals_have_their_class() -> None:
    with raises("callbacks", reason="unsupported"):
        run_exp(CONFIG, [object()])
    with raises("learning_rate is nan"):
        run_exp(CONFIG | {"learning_rate": math.nan})
    with raises("config.dataset"):
        plan(CONFIG | {"dataset": object()})
    with raises("lora_rank", reason="bad-value"):
        Trainer.open(CONFIG | {"lora_rank": "many"})
    with raises("--write", reason="not-granted", kind=fthost.DeniedError):
        run_exp(CONFIG | {"output_dir": "output"})
    with raises("", reason="diverged", kind=fthost.FailedError):
        run_exp(CONFIG | {"learning_rate": 1e30})
    with raises("MiB is available", reason="over-budget", kind=fthost.OverBudgetError) as caught:
        run_exp(CONFIG | {"memory_budget": "1MiB"})
    assert caught.error.needed_bytes == caught.error.details["leanest_bytes"] > caught.error.available_bytes == 1 << 20
    assert caught.error.advice and not plan(CONFIG | {"memory_budget": "1MiB"}).fits


def test_runs_can_be_watched_stopped_and_cancelled() -> None:
    assert wait_any([]) is None
    with Run.start(CONFIG) as short:
        assert budget().held_bytes > 0
        for entry, expected in zip(short, EXPECTED["llamafactory"]["steps"], strict=True):
            near(entry.loss, expected["loss"], 5e-4)
            near(entry.details["learning_rate"], expected["learning_rate"], 1e-9)
        assert (entry.step, entry.eval_loss, short.next_log(), short.wait().steps) == (6, None, None, 6)
        with Run.start(CONFIG | {"max_steps": 100_000, "logging_steps": 100_000}) as silent:
            assert wait_any([silent, short]) == 1
            silent.stop()
            assert silent.wait().details["stopped"]
    with Run.start(CONFIG | {"max_steps": 100_000}) as endless:
        assert endless.next_log()
        with raises("closed", 1, "closed"):
            wait_any([endless, short])
    endless.close()
    with raises("closed", reason="closed"):
        endless.wait()


def test_text_and_rows_are_encoded() -> None:
    with Trainer.open(CONFIG) as trainer:
        info = trainer.info()
        assert (info.step, info.cutoff_len, info.rows, info.trainable) == (0, 256, {"train": 6, "eval": 0}, True)
        assert info.planned_bytes == budget().held_bytes and info.limits["stops"] > 0
        assert trainer.decode(trainer.encode("Le café 你好")) == "Le café 你好"

        rows, expected = trainer.examples(), map(example, EXPECTED["llamafactory"]["examples"])
        assert [Example(row.tokens, row.weights) for row in rows] == list(expected)
        assert (rows[0].columns["output"], rows[0].truncated, rows[0].rejected) == ("Green.", False, None)
        assert (trainer.examples("train", 1, 2), trainer.examples(start=5)) == (rows[1:3], rows[5:])
        assert trainer.examples("eval") == []

        chat = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Green."}]
        assert trainer.encode_chat(chat).weights == rows[0].weights
        tool = {"type": "function", "function": {"name": "paint", "description": "Paints.", "parameters": {}}}
        assert "paint" in trainer.decode(trainer.encode_chat(chat[:1], [tool]).tokens)

        written("pairs.json", json.dumps([{"instruction": "Name a colour.", "chosen": "Green.", "rejected": "No."}]))
        columns = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
        catalog = {"a": {"file_name": "pairs.json", "ranking": True, "columns": columns}}
        written("dataset_info.json", json.dumps(catalog))
        trainer.reset(CONFIG | {"dataset_dir": SAVES, "dataset": "a"})
        [row] = trainer.examples()
        assert row.tokens == rows[0].tokens and row.rejected and "No." in trainer.decode(row.rejected.tokens)


def test_cross_entropy_and_adamw_match_pytorch() -> None:
    with Trainer.open(CONFIG | {"output_dir": SAVES / "loop"}) as trainer:
        trainer.forward_backward(BATCH)
        trainer.discard_gradient()
        for step in EXPECTED["adamw"]["steps"]:
            loss = losses.cross_entropy(trainer, BATCH)
            near(loss, step["loss"], 5e-4)
            near(trainer.optim_step(0.01, weight_decay=0.01) / step["grad_norm"], 1, 5e-4)
            trainer.log({"loss": loss, "tokens": 75})
        assert '"tokens"' in (SAVES / "loop/trainer_log.jsonl").read_text()

        count = sum(sum(item.weights) for item in BATCH)
        near(-sum(map(sum, trainer.log_probs(BATCH, policy="initial"))) / count, EXPECTED["lora"]["loss"])
        near(-sum(map(sum, trainer.log_probs(BATCH, policy="base"))) / count, EXPECTED["lora"]["loss_without_adapter"])
        trained, hot = trainer.log_probs(BATCH), trainer.log_probs(BATCH, temperature=1e6)
        near(hot[0][-1], -math.log(trainer.info().vocab_size), 1e-3)
        near(trainer.forward_backward(BATCH, temperature=1e6)[0][-1], hot[0][-1])

        trainer.save(SAVES / "saved")
        trainer.reset(CONFIG)
        assert trainer.info().step == 0 and trainer.log_probs(BATCH) != trained
        trainer.load(SAVES / "saved")
        assert trainer.info().step == 5 and trainer.log_probs(BATCH) == trained


def test_sampling_matches_pytorch_and_heeds_its_options() -> None:
    greedy = EXPECTED["greedy"]
    with Trainer.open(CONFIG) as trainer:
        prompt = trainer.encode_chat([{"role": "user", "content": greedy["message"]}]).tokens
        assert prompt == greedy["prompt_ids"]
        [found] = trainer.sample([prompt], max_new_tokens=12, temperature=0)
        assert (found.tokens, found.finish_reason) == (greedy["new_ids"], "length")
        assert found.text == trainer.decode(found.tokens)
        [scores] = trainer.log_probs([Example.from_completion(prompt, found.tokens)])
        for scored, sampled in zip(scores, [0.0] * len(prompt) + found.log_probs, strict=True):
            near(scored, sampled, 1e-4)

        def tokens(**options: Any) -> list[int]:
            return trainer.sample([prompt], max_new_tokens=12, **options)[0].tokens

        assert tokens(top_k=1) == tokens(top_p=1e-6) == found.tokens != tokens(temperature=0, policy="base")
        assert tokens(seed=1) == tokens(seed=1) != tokens(seed=2)
        assert tokens(temperature=0, stop=[found.tokens[2]]) == found.tokens[:3]


def test_dpo_matches_pytorch() -> None:
    expected = EXPECTED["dpo"]
    with Trainer.open(CONFIG) as trainer:
        reference = losses.margins(trainer, PAIRS, "base")
        for margin, (chosen, rejected) in zip(reference, expected["reference_log_probs"], strict=True):
            near(margin, chosen - rejected, 1e-3)
        result = losses.dpo(trainer, PAIRS, reference)
        near(result.loss, expected["loss"])
        near(pending_norm(trainer) / expected["grad_norm"], 1)
        assert result.accuracy == 0

        near(losses.dpo(trainer, PAIRS).loss, math.log(2))
        trainer.optim_step(1e-3, max_grad_norm=None)
        assert losses.dpo(trainer, PAIRS).accuracy == 1
        far = losses.dpo(trainer, PAIRS, [1e6, -1e6])
        assert 49_990 < far.loss < 50_010 and far.accuracy == 0.5
        with raises("reference_margins has 1"):
            losses.dpo(trainer, PAIRS, [0])
        with raises("tokens[1]", 1):
            losses.margins(trainer, [PAIRS[0], (BATCH[0], Example([1, 99_999], [0, 1]))])


def test_the_policy_gradient_is_clipped_on_one_side() -> None:
    with Trainer.open(CONFIG) as trainer:
        scored = zip(BATCH, trainer.log_probs(BATCH), strict=True)
        now = [[score for score, weight in zip(row, item.weights, strict=True) if weight] for item, row in scored]
        # The gradient is that of cross-entropy times the slope.
        cases = [(1, 1, -1, 1), (2, 1, -1.2, 0), (2, -1, 2, 2), (0.5, 1, -0.5, 0.5), (0.5, -1, 0.8, 0)]
        for ratio, advantage, loss, slope in cases:
            old = [[score - math.log(ratio) for score in row] for row in now]
            near(losses.clipped_policy_gradient(trainer, BATCH, old, [advantage] * 3), loss)
            near(pending_norm(trainer), slope * EXPECTED["lora"]["grad_norm"], 1e-4)
        losses.cross_entropy(trainer, BATCH)
        losses.clipped_policy_gradient(trainer, BATCH, now, [-1] * 3)
        near(pending_norm(trainer), 0, 1e-4)
        with raises("advantages has 2"):
            losses.clipped_policy_gradient(trainer, BATCH, now, [1, 1])
        with raises("old_log_probs[1] has 0", 1):
            losses.clipped_policy_gradient(trainer, BATCH, [now[0], [], now[2]], [1, 1, 1])


def test_the_top_k_agrees_with_log_probs() -> None:
    tokens = BATCH[0].tokens
    with Trainer.open(CONFIG) as trainer:
        [scores] = trainer.score_tokens([tokens], top_k=3, temperature=2)
        [plain] = trainer.log_probs([Example.from_completion(tokens[:1], tokens[1:])], temperature=2)
        for found, expected in zip(scores.log_probs, plain, strict=True):
            near(found, expected)
        assert scores.top_log_probs[5] == sorted(scores.top_log_probs[5], reverse=True)
        candidates = [Example.from_completion(tokens[:5], [token]) for token in scores.top_tokens[5]]
        for found, row in zip(scores.top_log_probs[5], trainer.log_probs(candidates, temperature=2), strict=True):
            near(found, row[5])
        assert trainer.sample([tokens[:5]], max_new_tokens=1, temperature=0)[0].tokens == scores.top_tokens[5][:1]
        with raises("top_k of at least 1"):
            SoftExample.from_teacher(BATCH[0], trainer.score_tokens([tokens])[0])
        with raises("expected 2, one for each token"):
            SoftExample.from_teacher(Example([1, 2], [0, 1]), scores)


def test_soft_targets_match_pytorch() -> None:
    # Each token is its own target twice, so the loss is plain cross-entropy.
    soft = [
        SoftExample(item.tokens, [[token, token] for token in item.tokens], [[w, 3 * w] for w in item.weights])
        for item in BATCH
    ]
    with Trainer.open(CONFIG) as trainer:
        near(losses.soft_cross_entropy(trainer, soft), EXPECTED["lora"]["loss"])
        near(pending_norm(trainer), EXPECTED["lora"]["grad_norm"], 1e-4)
        with raises("batch[1].targets[1] has 1", 1):
            trainer.score_targets([soft[0], SoftExample([1, 2], [[1, 1], [2]], [[0, 0], [1]])])
        with raises("batch[0].weights[1][0] is nan", 0):
            trainer.forward_backward_targets([SoftExample([1, 2], [[1], [2]], [[0], [math.nan]])])


def test_a_teacher_gives_a_student_its_targets() -> None:
    with Trainer.open(CONFIG) as trainer:
        [teacher] = trainer.score_tokens([BATCH[0].tokens], top_k=4, policy="base")
        soft = SoftExample.from_teacher(BATCH[0], teacher)
        for weights, weight in zip(soft.weights, BATCH[0].weights, strict=True):
            near(sum(weights), weight)
        likeliest, second = teacher.top_log_probs[-1][:2]
        near(soft.weights[-1][1] / soft.weights[-1][0], math.exp(second - likeliest))

        assert trainer.score_targets([soft], policy="base")[0][1] == [0] * 4
        [everywhere] = trainer.score_targets([soft], policy="base", all_positions=True)
        for found, expected in zip(sum(everywhere, []), sum(teacher.top_log_probs, []), strict=True):
            near(found, expected)
        before = losses.soft_cross_entropy(trainer, [soft])
        trainer.optim_step(1e-3)
        assert losses.soft_cross_entropy(trainer, [soft]) < before


def test_the_hosts_dpo_matches_pytorch() -> None:
    expected = EXPECTED["dpo"]
    with Trainer.open(CONFIG) as trainer:
        report = trainer.dpo(PAIRS, reference="base")
        near(report.loss, expected["loss"])
        near(pending_norm(trainer), expected["grad_norm"], 1e-4)
        near(sum(report.log_probs[2]), expected["policy_log_probs"][1][0], 1e-3)
        assert report.metrics["rewards/accuracies"] == 0

        def loss(*reference: Any, **options: Any) -> float:
            return trainer.dpo(PAIRS, *reference, forward_only=True, **options).loss

        near(loss(losses.pair_log_probs(trainer, PAIRS, "base"), reduction="sum"), 2 * expected["loss"], 1e-4)
        # Against the policy itself every margin is zero, which gives each loss a known value.
        near(loss(pref_loss="ipo", pref_beta=0.25), 4, 1e-4)
        near(loss(pref_loss="simpo", pref_beta=1e-9, simpo_gamma=2), math.log1p(math.exp(2)), 1e-4)
        assert loss(pref_ftx=1) > math.log(2) + 1
        assert loss(reference="base", dpo_label_smoothing=0.4) < expected["loss"] - 0.1
        assert pending_norm(trainer) == 0
        with raises("reference_log_probs has 0"):
            loss([])
        with raises("reference_log_probs[1] has 1", 1):
            loss([(0, 0), (0,)])


def test_the_hosts_policy_gradient_clips_each_side() -> None:
    prompt = EXPECTED["greedy"]["prompt_ids"]
    with Trainer.open(CONFIG) as trainer:
        [completion] = trainer.sample([prompt], max_new_tokens=8, seed=1)
        losses.cross_entropy(trainer, [Example.from_completion(prompt, completion.tokens)])
        norm = pending_norm(trainer)
        for ratio, advantage, loss, slope in [(1, 2, -2, 2), (2, 1, -1.3, 0), (0.5, -1, 0.9, 0)]:
            rollout = Rollout.from_sample(prompt, completion, advantage)
            rollout = replace(rollout, old_log_probs=[old - math.log(ratio) for old in rollout.old_log_probs])
            report = trainer.policy_gradient([rollout], clip_low=0.1, clip_high=0.3)
            near(report.loss, loss, 1e-3)
            near(report.metrics["mean_ratio"], ratio, 1e-3)
            near(pending_norm(trainer) / norm, slope, 1e-3)
        with raises("expected a Rollout", 0):
            trainer.policy_gradient(BATCH)


class CountingTrainer(Trainer):
    scoring_passes = 0

    def log_probs(self, *arguments: Any, **options: Any) -> list[list[float]]:
        self.scoring_passes += 1
        return super().log_probs(*arguments, **options)


def test_one_pass_equals_two() -> None:
    def halved(item: Example) -> Example:
        return Example(item.tokens, [weight / 2 for weight in item.weights])

    pairs = [(halved(chosen), rejected) for chosen, rejected in PAIRS]
    batch = [halved(BATCH[0]), BATCH[1]]
    old = [[-6.0 for weight in item.weights if weight] for item in batch]
    results = []
    # The second dropout is too small to drop anything, but it makes the SDK's losses take two passes.
    for dropout in (0, 1e-12):
        with CountingTrainer.open(NEW_ADAPTER | {"lora_dropout": dropout}) as trainer:
            result = [*losses.dpo(trainer, pairs, [-100, 100], beta=0.02), pending_norm(trainer)]
            result += [losses.clipped_policy_gradient(trainer, batch, old, [1, -0.5], 0.3), pending_norm(trainer)]
            results.append(result)
            assert (trainer.scoring_passes == 0) == (dropout == 0)
    for one, two in zip(*results, strict=True):
        near(one / two, 1)
    with Trainer.open(CONFIG) as trainer:
        # The host refuses a negative beta, which this function takes.
        near(losses.dpo(trainer, PAIRS, beta=-0.1).loss, math.log(2))


def test_a_snapshot_stays_frozen() -> None:
    with Trainer.open(CONFIG) as trainer:

        def train() -> None:
            losses.cross_entropy(trainer, BATCH)
            trainer.optim_step(1e-2)

        def behaviour(policy: str) -> object:
            drawn = trainer.sample([BATCH[0].tokens], max_new_tokens=4, seed=1, policy=policy)
            return drawn, trainer.log_probs(BATCH, policy=policy), trainer.score_tokens([[1, 2, 3]], policy=policy)

        train()
        trainer.snapshot("old")
        before = behaviour("current")
        near(trainer.dpo(PAIRS, reference="old", forward_only=True).loss, math.log(2))
        train()
        assert behaviour("old") == before != behaviour("current")
        assert trainer.info().snapshots == ["old"]
        trainer.drop_snapshot("old")
        with raises("old"):
            behaviour("old")


def test_the_log_takes_texts_and_metrics() -> None:
    texts = {"prompt": 'Say "hi".', "answers": ["hi\n", "你好"], "word": "inf"}
    with Trainer.open(CONFIG | {"output_dir": SAVES / "texts"}) as trainer:
        trainer.log(trainer.dpo(PAIRS).metrics | texts)
    entry = json.loads((SAVES / "texts/trainer_log.jsonl").read_text())
    assert entry | texts == entry and entry["logps/chosen"] < 0


def test_wrong_arguments_are_invalid_and_never_trap() -> None:
    wrong: Any
    with Trainer.open(CONFIG) as trainer:
        for wrong in (-1, 1.5, 2**32 + 1, "1", None, 99_999):
            with raises("tokens[1]", 1):
                trainer.log_probs([BATCH[0], Example([1, wrong], [0, 1])])
            with raises("prompts[1]", 1):
                trainer.sample([[1], [wrong]])
            with raises("tokens[0]", 0):
                trainer.decode([wrong])
        for wrong in (math.nan, math.inf, 1e39, 10**400, "1", None):
            with raises("weights[1]", 0):
                trainer.forward_backward([Example([1, 2], [0, wrong])])
            with raises("learning"):
                trainer.optim_step(wrong)
        for wrong in (None, b"text", "\ud800"):
            with raises("expected text"):
                trainer.encode(wrong)
        with raises("temperature is nan"):
            trainer.sample([[1]], temperature=math.nan)
        with raises("loss is inf"):
            trainer.log({"loss": math.inf})
        with raises("start is -1"):
            trainer.examples(start=-1)
        with raises("add up to 0"):
            losses.cross_entropy(trainer, [Example([1, 2], [0, 0])])
    trainer.close()
    with raises("closed", reason="closed"):
        trainer.info()


def test_a_handle_that_nothing_refers_to_is_closed() -> None:
    assert Trainer.open(CONFIG).info().planned_bytes > budget().held_bytes


def stage_config(stage: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    written(f"{stage}.json", json.dumps(rows))
    return NEW_ADAPTER | {"stage": stage, "dataset_dir": SAVES, "dataset": f"{stage}.json"}


def test_kto_rows_have_labels() -> None:
    rows = [{"prompt": "Name a colour.", "completion": "Green.", "label": label} for label in (True, False)]
    with Trainer.open(stage_config("kto", rows)) as trainer:
        assert [row.label for row in trainer.examples()] == [True, False]
        assert trainer.encode_chat([{"role": "user", "content": "Hi"}]).label is None


def test_a_trained_reward_model_scores_replies() -> None:
    config = stage_config("rm", [{"prompt": "Name a colour.", "chosen": "Green.", "rejected": "Seven."}])
    report = run_exp(config | {"output_dir": SAVES / "rm", "eval_dataset": "rm.json", "do_eval": True})
    assert (report.metrics["eval_accuracy"], report.metrics["eval_loss"]) == (1, report.eval_loss)
    with Trainer.open(config | {"adapter_name_or_path": SAVES / "rm", "do_train": False}) as judge:
        [row] = judge.examples()
        assert row.rejected
        chosen, rejected = judge.rewards([row.tokens, row.rejected.tokens])
        near(report.eval_loss, math.log1p(math.exp(rejected - chosen)))


if __name__ == "__main__":
    if sys.argv[1:] == ["raise"]:
        raise RuntimeError("told to fail")
    if sys.argv[1:] == ["exit"]:
        sys.exit(7)
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            test()
            assert budget().held_bytes == 0, name
    print("ok")
