"""`T.nvvm`."""

from .op import OPS, Op


class Namespace:
    def __getattr__(self, name: str) -> Op:
        if name in OPS:
            return OPS[name]
        import difflib

        near = difflib.get_close_matches(name, OPS)
        raise AttributeError(f"T.nvvm has no op {name!r}." + (f" Did you mean {' or '.join(near)}?" if near else ""))

    def __dir__(self) -> list[str]:
        return sorted(OPS)
