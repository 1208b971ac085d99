"""A run, from its settings to its exported model."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from largepref import summary
from largepref.calibration import calibrate
from largepref.checkpoint.format import Checkpoint
from largepref.checkpoint.identity import identity, require_same_run
from largepref.checkpoint.training import find_checkpoint, restore
from largepref.config import Config
from largepref.console import quiet_libraries, say
from largepref.data import report
from largepref.engine.ranks import joined
from largepref.export import SHARD_BYTES, export, write_model
from largepref.failures import explained
from largepref.feedback.rewards import Feedback
from largepref.files import remove
from largepref.job import Job, plan_job
from largepref.loading import load_policy
from largepref.loop import Loop, best_checkpoint
from largepref.metrics.recorder import Recorder
from largepref.online.collect import Collector
from largepref.online.people import SAMPLED
from largepref.online.source import OnlineSource
from largepref.reference import load_live_reference, load_separate_reference, load_starting_reference
from largepref.run_folder import RunFolder, claim_folder
from largepref.sampling import EngineSampler
from largepref.showcase import Showcase
from largepref.source import FixedSource, Source
from largepref.specs import swap_folder
from largepref.steps import Steps, in_steps
from largepref.stopping import stop_requests


def train(config: Config) -> Path:
    with (
        quiet_libraries(),
        joined(config.train.timeout) as ranks,
        claim_folder(config, ranks) as folder,
        explained(config, ranks, folder),
    ):
        day = ranks.from_first(folder.first_day)
        job = plan_job(config, ranks, day)
        if ranks.from_first(folder.model.exists):
            ranks.from_first(lambda: require_same_run(job, folder.settings()))
            say("finished", f"earlier; the model is in {folder.model}")
            return folder.model
        for line in report.summary(job.data):
            say(*line)
        checkpoint = find_checkpoint(job, folder.checkpoints)
        if ranks.from_first(lambda: any(folder.rounds.glob(f"*/{SAMPLED}"))):  # people may be labelling them
            ranks.from_first(lambda: require_same_run(job, folder.settings()))
        ranks.from_first(lambda: folder.record(config, day, identity(job)))
        if checkpoint is None or checkpoint.manifest.step < job.order.total_steps:
            checkpoint = _run(job, folder, checkpoint)
        ranks.from_first(lambda: _export(config, folder, checkpoint))
        say("finished", f"the model is in {folder.model}")
    return folder.model


def _run(job: Job, folder: RunFolder, start: Checkpoint | None) -> Checkpoint:
    """Load the models, train to the last step, and free them."""
    config, done = job.config, start.manifest.step if start else 0
    with ExitStack() as stack:
        stop = stack.enter_context(stop_requests(folder.stop_file))
        with job.ranks.failing_together():
            feedback = Feedback(job)
        work = [(job.data.train, indices) for indices in job.order.steps(done)] + in_steps(job, job.data.eval)
        separate_reference = load_separate_reference(job, work, stop)
        policy = load_policy(job, keep_starting_adapter=config.reference_is_live and job.reference_shares_weights)
        stack.callback(remove, swap_folder(config, job.ranks.rank))
        stack.callback(policy.engine.close)
        if live_reference := load_live_reference(job, policy):
            stack.callback(live_reference.close)
        calibration = calibrate(job, policy, live_reference, folder)
        job = replace(job, token_budget=calibration.plan.token_budget)
        reference = separate_reference or live_reference or load_starting_reference(job, policy, work, stop)
        steps = Steps(job, policy, reference)
        source: Source = FixedSource(steps)
        if config.online:
            collector = Collector(job, config.online, EngineSampler(job, policy), feedback, stop)
            source = OnlineSource(steps, collector, folder, done)
        for line in (*summary.setup(steps, calibration), ("", source.summary)):
            say(*line)
        showcase = Showcase(job, policy) if config.monitor.samples else None
        if start:
            restore(policy, steps.moving_state(), start)
            say("resuming", f"from {start.folder}")
        recorder = stack.enter_context(closing(Recorder(folder.path, config, done))) if job.ranks.is_first else None
        return Checkpoint(Loop(job, steps, source, showcase, recorder, folder, saved=done).run(stop))


def _export(config: Config, folder: RunFolder, last: Checkpoint) -> None:
    """`model` comes last: it marks the run as finished."""
    trust = config.model.trust_remote_code
    if best := best_checkpoint(config, folder, last.manifest.step):
        remove(folder.best_model)
        export(folder.checkpoints / f"step-{best}", folder.best_model, trust=trust)
    write_model(last, folder.model, merge_to=None, shard_bytes=SHARD_BYTES, trust=trust)
