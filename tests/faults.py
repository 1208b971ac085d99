"""Things that go wrong inside a rank. `jobs.Job` calls one before the command starts."""

import os
import resource
import signal
import time
from contextlib import contextmanager, nullcontext
from datetime import date
from unittest.mock import patch

import numpy as np
import torch
from operators import Operators

from largepref import calibration, loading, sampling, steps
from largepref.checkpoint import training
from largepref.engine.memory import MemoryMeter
from largepref.online import collect
from largepref.records import MicroBatchPlan
from largepref.run_folder import RunFolder


def _on_call(owner, name, number, action, rank=None):
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(None)
        if len(calls) == number and rank in (None, int(os.environ.get("RANK", 0))):
            action()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def _raise(error):
    def action():
        raise error

    return action


def no_weights():
    _on_call(loading, "load_model", 1, _raise(AssertionError("weights were loaded")))


def signal_at(step, number, rank=None):
    _on_call(steps.Steps, "train", step, lambda: os.kill(os.getpid(), number), rank)


def touch_at(step, path):
    _on_call(steps.Steps, "train", step, path.touch)


def kill_in_save(number, function):
    _on_call(training, function, number, lambda: os.kill(os.getpid(), signal.SIGKILL))


def crash_at(step, rank):
    _on_call(steps.Steps, "train", step, _raise(ZeroDivisionError("this rank's own error")), rank)


def stall_at(step, rank):
    _on_call(steps.Steps, "train", step, lambda: time.sleep(300), rank)


def out_of_memory():
    _on_call(steps, "objective", 1, lambda: torch.empty(1 << 60, dtype=torch.uint8))


def full_disk_at(step, rank):
    """From then on the kernel refuses to grow any file past 20 kB."""
    _on_call(steps.Steps, "train", step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)), rank)


def nan_loss(at_steps, rank):
    train, objective, taken = steps.Steps.train, steps.objective, []

    def counting(*args):
        taken.append(None)
        return train(*args)

    def spoiled(*args):
        values = objective(*args)
        if len(taken) in at_steps and int(os.environ.get("RANK", 0)) == rank:
            values["loss"] = values["loss"] + torch.nan
        return values

    steps.Steps.train, steps.objective = counting, spoiled


def require_sharded():
    """Fail unless each rank holds only its share, from the moment that the model has loaded."""
    load = loading.load_model

    def checked(*args):
        model = load(*args)
        for parameter in model.parameters():
            assert parameter.numel() == 0
            assert parameter.ds_tensor.numel() == -(-parameter.ds_numel // int(os.environ["WORLD_SIZE"]))
        return model

    loading.load_model = checked


def require_freed_reference():
    """Fail if any weights of the reference are still held when training starts."""
    load, loaded = loading.load_model, []

    def recorded(*args):
        loaded.append(load(*args))
        return loaded[-1]

    def check():
        assert not any(p.numel() or hasattr(p, "ds_tensor") for model in loaded[1:] for p in model.parameters())

    loading.load_model = recorded
    _on_call(steps.Steps, "train", 1, check)


def environment(variables):
    os.environ.update(variables)


def end_at_once_on(rank):
    """That rank's samples end with their first token, and the others' never do."""
    ends = tuple(range(400)) if int(os.environ["RANK"]) == rank else (-2,)
    collect.end_tokens = lambda job: ends


def as_under_srun():
    for ours, slurms in {"WORLD_SIZE": "STEP_NUM_TASKS", "RANK": "PROCID", "LOCAL_RANK": "LOCALID"}.items():
        os.environ[f"SLURM_{slurms}"] = os.environ.pop(ours)


def compiled_after(last):
    """Something has been compiled by the end of that step, and nothing is after it."""
    from torch._dynamo.utils import counters

    train = steps.Steps.train

    def watched(self, step, examples):
        assert step <= last or counters["stats"]["unique_graphs"] > 4
        with torch.compiler.set_stance("fail_on_recompile" if step > last else "default"):
            return train(self, step, examples)

    steps.Steps.train = watched


def limit_memory(available_bytes):
    """Report that much as available, and fail if a trial or a training micro-batch takes more."""
    calibration._get_available_bytes = lambda *_: available_bytes
    measure, train = MemoryMeter.measure, steps.Steps.train

    @contextmanager
    def measure_within_limit(meter):
        with measure(meter):
            yield
        assert meter.peak_bytes <= available_bytes

    def train_within_limit(*args):
        with MemoryMeter(torch.device("cpu")).measure():
            return train(*args)

    MemoryMeter.measure, steps.Steps.train = measure_within_limit, train_within_limit


def no_trials():
    _on_call(MemoryMeter, "measure", 1, _raise(AssertionError("memory was measured")))


def require_one_model():
    """Fail if any weights of the reference are still held when the policy loads."""
    load = loading.load_model
    loaded = []

    def checked(*args):
        assert not any(p.numel() or hasattr(p, "ds_tensor") for model in loaded for p in model.parameters())
        loaded.append(load(*args))
        return loaded[-1]

    loading.load_model = checked


def use_plan(*fields):
    calibration.list_plans = lambda *_: [MicroBatchPlan(*fields)]


def count_products(path, *plan):
    """Rank 0 writes the number of linear layers' products in a step."""
    use_plan(*plan)
    train = steps.Steps.train

    def counted(*args):
        with Operators() as seen:
            result = train(*args)
        if os.environ["RANK"] == "0":
            path.write_text(str(seen.counts["aten::mm"]))
        return result

    steps.Steps.train = counted


def change_directory(directory):
    os.chdir(directory)


def long_ago_in(folder):
    os.chdir(folder)
    RunFolder.first_day = lambda self: date(2001, 2, 3)


def stop_in_sampling(number):
    """A rank saves after each prompt, and is asked to stop as it begins that one."""
    collect.SAVED_EVERY = 1
    _on_call(sampling.EngineSampler, "sample", number, lambda: os.kill(os.getpid(), signal.SIGTERM))


def decodes_at_most(prompts):
    decode, seen = sampling.decode, []

    def counted(model, run, requests, *args, **kwargs):
        seen.extend(requests)
        assert len(seen) <= prompts
        return decode(model, run, requests, *args, **kwargs)

    sampling.decode = counted


def require_prefetching():
    """ZeRO-3 prefetches only while each pass is the one that it has recorded, or a beginning of that."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    def forbid():
        PartitionedParameterCoordinator._invalidate_trace = _raise(AssertionError("the trace was dropped"))

    _on_call(steps.Steps, "train", 3, forbid)


def allow_triton_on_cpu():
    """DeepSpeed defines its kernels only where it finds a GPU, and launches them only on CUDA tensors."""
    with patch("triton.backends.nvidia.driver.CudaDriver.is_active", return_value=True):
        for name in ("fused_rms_norm", "fused_rotary_pos_emb"):
            patch(f"deepspeed.ops.triton_ops.{name}.assert_supported").start()
    patch("torch.cuda.device", nullcontext).start()


def interpret_fused_kernels():
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def broadcast(builder, result_type, scalar):
        """The interpreter's own turns the result of a comparison into an integer, which is no mask."""
        return TensorHandle(np.full(result_type.shape, scalar.data.flat[0]), scalar.dtype.scalar)

    allow_triton_on_cpu()
    patch.object(InterpreterBuilder, "create_splat", broadcast).start()
    patch("largepref.config.schema.ModelConfig.uses_fused_kernels", return_value=True).start()


def apply_all(*faults):
    for name, *args in faults:
        globals()[name](*args)
