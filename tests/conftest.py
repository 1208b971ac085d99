import json
import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_TOKEN"] = "hf_not_a_real_token"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the ranks of these tests are CPU ranks; tools/gpu_check.py covers CUDA
os.environ["DS_ACCELERATOR"] = "cpu"

import pytest
from hypothesis import HealthCheck, settings
from jobs import run
from reading import Reader
from tiny import chat_pairs, make_tokenizer, save_model, write_jsonl

from largepref.config.deepspeed import SHIPPED

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """A model, 11 pairs, and DeepSpeed configs that shard even the smallest parameter and release it after use."""
    folder = tmp_path_factory.mktemp("shelf")
    save_model(folder / "llama", attention_dropout=0.3, tie_word_embeddings=True)
    write_jsonl(folder / "pairs.jsonl", chat_pairs(11))
    for path in SHIPPED.glob("*.json"):
        config = json.loads(path.read_text())
        config["zero_optimization"] |= {
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": 3000,  # as in a large model, a pass then ends with prefetches under way
            "sub_group_size": 10_000,
        }
        (folder / path.name).write_text(json.dumps(config))
    return folder


def _recipe(shelf, folder):
    """Two epochs of three steps. Each epoch's last step is short, with an odd number of pairs."""
    return {
        "output": folder / "run",
        "cache_dir": folder / "cache",
        "deepspeed": shelf / "zero3.json",
        "model.name": shelf / "llama",
        "model.precision": "fp32",
        "data.train": shelf / "pairs.jsonl",
        "data.shuffle": False,
        "optim.lr": 1e-3,
        "train.batch_size": 4,
        "train.epochs": 2,
    }


@pytest.fixture
def recipe(shelf, tmp_path):
    return _recipe(shelf, tmp_path)


@pytest.fixture(scope="session")
def baseline(shelf, tmp_path_factory):
    """The recipe, unbroken, on one rank."""
    return run(_recipe(shelf, tmp_path_factory.mktemp("baseline")))


@pytest.fixture
def reader(shelf, tmp_path):
    return Reader(shelf / "llama", tmp_path)


@pytest.fixture
def base_reader(tmp_path):
    """For a model with no chat template, whose tokenizer adds a BOS."""
    return Reader(save_model(tmp_path / "base", tokenizer=make_tokenizer(None, bos=True)), tmp_path)
