# Sourced by the README's commands: creates .venv with the pinned versions, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
expected_checksum=$(cat .python-version setup.py constraints.txt | cksum)
if [ "$(cat .venv/installed 2>/dev/null)" != "$expected_checksum" ]; then
  echo "Installing into .venv ..."
  python_version=$(cat .python-version)
  python=${PYTHON:-python$python_version}
  command -v "$python" > /dev/null || { echo "$python was not found: install Python $python_version, or set PYTHON" >&2; exit 2; }
  [[ $(.venv/bin/python -m pip --version 2>/dev/null) == *"(python $python_version)" ]] || "$python" -m venv --clear .venv
  .venv/bin/python -m pip install --quiet --constraint constraints.txt uv
  .venv/bin/uv pip install --quiet --compile-bytecode --python .venv/bin/python --constraint constraints.txt --editable '.[dev]'
  echo "$expected_checksum" > .venv/installed
fi
source .venv/bin/activate
