"""Real trainers that know nothing of jobkit lose both their nodes, and end as if they had not.

To spare a second start, the first attempt is the unbroken run: it stops saving after step 8, trains on to
step 12, records its weights, and waits to be killed.
"""

import textwrap

import pytest

import jobkit
from tests.support.jobs import log_of, lose_nodes, names_of
from tests.support.programs import pytorch_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

RECORDING = """
import hashlib
def digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()
def record(weights, steps):
    (FLAGS / f"result-{ATTEMPT}-{RANK}").write_text(f"{weights} {steps}")
    flag(f"trained-{ATTEMPT}-{RANK}")
    if ATTEMPT == 1:
        await_flag("never")
def may_save(step):
    return ATTEMPT > 1 or step <= 8
"""

TRAINER = """
    import torch, transformers
    class Observer(transformers.TrainerCallback):
        steps = 0
        def on_step_end(self, args, state, control, **_):
            self.steps += 1
            control.should_save &= may_save(state.global_step)
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    if "lora" in sys.argv:
        import peft
        lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    best = dict(load_best_model_at_end=True, metric_for_best_model="score", eval_strategy="steps", eval_steps=2)
    quiet = dict(disable_tqdm=True, eval_strategy="steps", eval_steps=3)
    arguments = transformers.TrainingArguments(
        str(OUT), max_steps=12, save_steps=2, save_total_limit=2, learning_rate=0.01, use_cpu=True,
        per_device_train_batch_size=2, report_to="none",
        **(best if "best" in sys.argv else quiet if "quiet" in sys.argv else {}),
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    observer = Observer()
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:2], callbacks=[observer],
        compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - 2)},
    )
    trainer.train(resume_from_checkpoint=sys.argv[1].partition("=")[2] or None)
    record(digest(model.state_dict().values()), observer.steps)
    trainer.save_model()
"""

LOAD = """
    import transformers
    print(digest(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).state_dict().values()))
"""

ACCELERATE = """
    import torch
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration, set_seed
    project = ProjectConfiguration(str(OUT), automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project)
    set_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    model, optimizer = accelerator.prepare(model, optimizer)
    set_seed(0, device_specific=True)
    done = 0
    if RESUME:
        accelerator.load_state(RESUME)
        project.iteration = int(RESUME.rpartition("_")[2]) + 1
        done = 4 * project.iteration
    for step in range(done + 1, 13):
        optimizer.zero_grad()
        loss = model(torch.rand(3, 4)).square().sum()
        accelerator.backward(loss)
        optimizer.step()
        accelerator.print(f"step {step} loss {loss.item()}")
        if step % 4 == 0 and may_save(step):
            accelerator.save_state()
    record(digest(model.state_dict().values()), 12 - done)
    accelerator.end_training()
"""

LIGHTNING = """
    import lightning, torch
    class Net(lightning.LightningModule):
        steps = 0
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 2)
        def training_step(self, batch, _):
            self.steps += 1
            if not may_save(self.global_step) and self.trainer.checkpoint_callback:
                self.trainer.callbacks.remove(self.trainer.checkpoint_callback)
            loss = self.layer(batch).square().sum()
            self.log("loss", loss)
            return loss
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)
    lightning.seed_everything(0)
    net, rows = Net(), torch.utils.data.DataLoader(torch.rand(16, 4), batch_size=2)
    trainer = lightning.Trainer(
        default_root_dir=OUT, max_epochs=3, accelerator="cpu", strategy="ddp", num_nodes=2, devices=1,
        log_every_n_steps=1,
    )
    trainer.fit(net, rows, ckpt_path=RESUME or None)
    record(digest(net.state_dict().values()), net.steps)
"""

DISTRIBUTED_CHECKPOINT = """
    import torch, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    def state(step):
        return dict(zip(("model", "optimizer", "step"), (*get_state_dict(model, optimizer), step)))
    loaded = state(0)
    if RESUME:
        dcp.load(loaded, checkpoint_id=RESUME)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    for step in range(loaded["step"] + 1, 13):
        optimizer.zero_grad()
        model(torch.full((3, 4), step / 10 + RANK)).square().sum().backward()
        optimizer.step()
        if step % 4 == 0 and may_save(step):
            dcp.save(state(step), checkpoint_id=OUT / f"step-{step}")
    record(digest(model.state_dict().values()), 12 - loaded["step"])
    torch.distributed.destroy_process_group()
"""

# Each rank trains a model of its own, so it ends well only if it gets its own file back.
MINDSPORE = """
    import mindspore as ms, numpy as np
    from mindspore.train import CheckpointConfig, LossMonitor, Model, ModelCheckpoint
    ms.set_seed(RANK)
    x = np.random.RandomState(RANK).rand(8, 4).astype("float32")
    rows = ms.dataset.NumpySlicesDataset((x, x[:, :2]), ["x", "y"], shuffle=False).batch(2)
    net = ms.nn.Dense(4, 2)
    optimizer = ms.nn.Momentum(net.trainable_params(), 0.1, 0.9)
    model, done = Model(net, ms.nn.MSELoss(), optimizer), 0
    if RESUME:
        loaded = ms.load_checkpoint(RESUME)
        done = int(loaded["epoch_num"])
        ms.load_param_into_net(optimizer, loaded)
    saving = ModelCheckpoint("net", str(OUT / f"rank_{RANK}"), CheckpointConfig(4, append_info=["epoch_num"]))
    if not done:
        model.train(2, rows, callbacks=[LossMonitor(), saving])
    model.train(3, rows, callbacks=[LossMonitor()], initial_epoch=done or 2)
    record(digest(net.trainable_params()), 12 - 4 * done)
"""


def submit(jobs, script, *arguments, nodes=2, python=None, **keys):
    return jobs.submit(
        RECORDING + textwrap.dedent(script),
        run=[str(python or pytorch_program()), "train.py", *arguments],
        nodes=nodes,
        env={"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"},
        **keys,
    )


def break_and_compare(jobs, run, save, nodes=2, metric=None):
    """Lose every node, check that the run goes on from `save`, and return rank 0's final weights."""
    trained = [jobs.flags / f"trained-1-{rank}" for rank in range(nodes)]
    wait_until(lambda: all(flag.exists() for flag in trained) or run.status().state == "failed", timeout=400)
    assert all(flag.exists() for flag in trained), log_of(run)
    wait_until(lambda: names_of(run)[:1] == [save], f"{save} to be committed")
    if metric:  # a lost node takes its last seconds with it
        wait_until(lambda: any(metric in point.values and (point.step or 0) >= 11 for point in run.metrics()))
    lose_nodes([jobs.await_flag(flag.name) for flag in trained])
    status = run.wait()
    assert (status.state, status.attempt, status.resumed_from) == ("succeeded", 2, save), log_of(run)
    for rank in reversed(range(nodes)):
        unbroken, resumed = ((jobs.flags / f"result-{n}-{rank}").read_text().split() for n in (1, 2))
        assert (unbroken[1], resumed) == ("12", [unbroken[0], "4"])
    return resumed[0]


def assert_ranked_and_drawn(run, metric):
    comparison = jobkit.compare(run)
    assert (comparison.by, comparison.best.id) == (metric, run.id)
    assert f'aria-label="{metric}"' in jobkit.report(run)


def test_trainer_resumes_exactly_and_its_latest_is_the_final_model(jobs):
    run = submit(jobs, TRAINER, "--resume_from_checkpoint=${{resume}}")
    weights = break_and_compare(jobs, run, "checkpoint-8")
    loading = submit(jobs, LOAD, str(run.pull(jobs.flags / "latest", "latest").path), nodes=1)
    assert loading.wait().state == "succeeded" and weights in log_of(loading), log_of(loading)


def test_trainer_with_peft_resumes_exactly_and_its_latest_is_the_final_adapter(jobs, tmp_path):
    run = submit(jobs, TRAINER, "--resume_from_checkpoint=${{resume}}", "lora")
    break_and_compare(jobs, run, "checkpoint-8")
    latest = {file.name for file in run.pull(tmp_path / "latest", "latest").path.iterdir()}
    assert {"adapter_config.json", "adapter_model.safetensors"} <= latest and "optimizer.pt" not in latest


def test_trainer_finds_its_best_model_after_a_restart_although_one_save_is_kept(jobs):
    run = submit(
        jobs, TRAINER, "--resume_from_checkpoint=${{resume}}", "best", nodes=1, checkpoints={"keep": 1}
    )
    break_and_compare(jobs, run, "checkpoint-8", nodes=1, metric="eval_score")
    assert {name for name in names_of(run) if "-" in name} == {"checkpoint-2", "checkpoint-12"}
    assert run.curves()["eval_score"].points() == [(step, 2 - step) for step in range(2, 13, 2)]
    assert [save.metrics["eval_score"] for save in run.checkpoints() if "-" in save.name] == [-10, 0]
    assert_ranked_and_drawn(run, "eval_score")


def test_trainer_without_its_bar_gives_a_save_no_earlier_score(jobs):
    run = submit(
        jobs, TRAINER, "--resume_from_checkpoint=", "quiet", nodes=1, checkpoints={"best": "eval_score"}
    )
    jobs.flag("never")
    assert run.wait().state == "succeeded", log_of(run)
    scores = {save.name: save.metrics.get("eval_score") for save in run.checkpoints() if "-" in save.name}
    assert (scores.pop("checkpoint-6"), scores.pop("checkpoint-8")) == (-4, None)
    assert set(scores.values()) <= {None}  # Trainer may delete the first two before they are stored


def test_accelerate_resumes_exactly(jobs):
    break_and_compare(jobs, submit(jobs, ACCELERATE), "checkpoints/checkpoint_1")


def test_lightning_resumes_exactly(jobs):
    save = "lightning_logs/version_0/checkpoints/epoch=1-step=8.ckpt"
    run = submit(jobs, LIGHTNING)
    break_and_compare(jobs, run, save, metric="loss")
    assert [step for step, _ in run.curves()["loss"].points()] == list(range(12))
    assert_ranked_and_drawn(run, "loss")


def test_torch_distributed_checkpoint_resumes_exactly(jobs):
    break_and_compare(jobs, submit(jobs, DISTRIBUTED_CHECKPOINT), "step-8")


def test_mindspore_resumes_each_rank_from_its_own_file(jobs):
    break_and_compare(jobs, submit(jobs, MINDSPORE, python="python"), "rank_0/net-2_4.ckpt")
