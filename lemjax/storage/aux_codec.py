"""An `Outcome`'s `aux` as JSON text, which holds no pickle and no code.

Numbers, strings, None and lists are themselves. Any other node is an object with one key, which
names its type.
"""

import base64
import collections
import functools
import io
import json
from typing import Any

import numpy as np
from jaxtyping import PyTree

from lemjax.results.tables import list_children


def encode_aux(aux: PyTree) -> str:
    """A registered class, such as a dataclass, is stored as a dict of its children."""
    return json.dumps(_encode_node(aux))


def decode_aux(text: str) -> PyTree:
    return json.loads(text, object_hook=_decode_object)


def _encode_node(node: Any) -> Any:
    if node is None or isinstance(node, str | int | float):
        return node
    if (children := list_children(node)) is None:
        array, buffer = np.asarray(node), io.BytesIO()
        if array.dtype.kind == "V":  # JAX's narrow floats, which the .npy format lacks
            array = array.astype(np.float32)
        np.save(buffer, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)
        tag = "scalar" if isinstance(node, np.generic | complex) else "array"
        return {tag: base64.b64encode(buffer.getvalue()).decode()}
    if isinstance(node, list | tuple) and not hasattr(node, "_fields"):
        items = list(map(_encode_node, node))
        return items if isinstance(node, list) else {"tuple": items}
    pairs = [[_encode_key(key), _encode_node(child)] for key, child in children]
    return {"namedtuple" if isinstance(node, tuple) else "dict": pairs}


def _encode_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return {"tuple": list(map(_encode_key, key))}
    key = key.item() if isinstance(key, np.generic) else key
    return key if key is None or isinstance(key, str | int | float) else str(key)


def _decode_object(entry: dict[str, Any]) -> Any:
    ((tag, content),) = entry.items()
    if tag in ("array", "scalar"):
        array = np.load(io.BytesIO(base64.b64decode(content)), allow_pickle=False)
        return array[()] if tag == "scalar" else array
    if tag == "namedtuple":
        return _create_record_class(tuple(name for name, _ in content))(*dict(content).values())
    return tuple(content) if tag == "tuple" else dict(content)


@functools.cache
def _create_record_class(field_names: tuple[str, ...]) -> type:
    return collections.namedtuple("Record", field_names, rename=True)
