"""Imported by the fork server, so that all ranks on a CPU share one import of NeMo, which takes 20 seconds."""

import gc
import os
import tempfile

from nemo_kd.portable.startup import hide_gpus, import_megatron

hide_gpus()
gc.disable()  # imports leave little garbage, and looking for it takes a tenth of their time

with tempfile.TemporaryFile() as _output:
    os.dup2(_output.fileno(), 1)
    os.dup2(_output.fileno(), 2)
    try:
        import_megatron()
        import nemo_kd.jobs.evaluate.rank
        import nemo_kd.jobs.generate.rank
        import nemo_kd.jobs.record.rank
        import nemo_kd.jobs.train.loop  # noqa: F401
    except Exception as error:  # the rank imports it again, and reports the error
        print(error, flush=True)
    _output.seek(0)
    IMPORT_NOISE = _output.read()

gc.freeze()  # else each collection in a rank walks these objects, and so copies their pages
gc.enable()
