from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="largepref",
    version="0.2.0",
    description="Align large language models from preferences, on DeepSpeed ZeRO-3",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.15",
    packages=find_packages(include=["largepref", "largepref.*"]),
    # largepref/ds_configs links to the top-level folder, so that the wheel ships the one copy.
    package_data={"largepref": ["py.typed", "ds_configs/*.json", "examples/*"]},
    install_requires=[
        "accelerate>=1.16",  # transformers needs it to load a model sharded
        "datasets>=5.3",
        "deepspeed>=0.20.4,<0.21",  # largepref.engine uses private parts of its ZeRO-3 optimizer
        "filelock>=4.7",
        "fsspec>=2027.1",
        "httpcore2!=2.19.0",  # the hub client's transport; that release overflows on a large HF_HUB_ETAG_TIMEOUT
        "numpy>=2.6",
        "protobuf>=7.37",  # with sentencepiece, reads a tokenizer.model
        "psutil>=7.2",
        "pyarrow>=27",
        "pydantic>=2.14",
        "pydantic-core>=2.50",
        "pyyaml>=6.0.5",
        "safetensors>=0.8",
        "sentencepiece>=0.2.3",
        "tensorboard>=2.22",
        "tokenizers>=0.23.3",
        "torch>=2.16",
        "tqdm>=4.70",
        "transformers>=5.27.1",
        "triton>=3.9",
        "xxhash>=4.1",
    ],
    extras_require={
        "lora": ["peft>=0.22"],
        "judge": ["openai>=3.80"],
        "math": ["math-verify>=0.9"],
        "dev": [
            "fastapi",  # with uvicorn, for `transformers serve`
            "hypothesis",
            "import-linter",
            "math-verify",
            "matplotlib",
            "mypy",
            "openai",
            "peft",
            "pytest",
            "pytest-xdist",
            "ruff",
            "trl",
            "types-PyYAML",
            "uvicorn",
        ],
    },
    entry_points={"console_scripts": ["largepref = largepref.cli:main"]},
)
