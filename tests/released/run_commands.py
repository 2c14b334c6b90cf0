"""Runs commands of whichever `nemo_kd` is on the path. Its argument is a JSON list of [variables, command line].

The variable STATUS is the exit status to expect.
"""

import importlib
import json
import os
import sys

if __name__ == "__main__":
    for variables, (command, *arguments) in json.loads(sys.argv[1]):
        module = importlib.import_module(f"nemo_kd.{command}")
        assert module.__file__.startswith(os.environ["PYTHONPATH"])
        os.environ.update(variables)
        assert module.main(arguments) == int(variables.get("STATUS", 0)), arguments
        for name in variables:
            del os.environ[name]
