"""torch's collectives of Python objects unpickle whatever arrives, over connections that nothing authenticates."""

import pickle
from collections.abc import Callable
from typing import Any, BinaryIO


def seal_objects(seal: Callable[[bytes], bytes], unseal: Callable[[bytes], bytes]) -> None:
    """`unseal` raises for anything that `seal` didn't give, on this rank or another."""
    from torch.distributed import distributed_c10d

    class Sealed:
        def __init__(self, file: BinaryIO) -> None:
            self._file = file

        def dump(self, value: Any) -> None:
            self._file.write(seal(pickle.dumps(value)))

        def load(self) -> Any:
            return pickle.loads(unseal(self._file.read()))

    vars(distributed_c10d).update(_pickler=Sealed, _unpickler=Sealed)
