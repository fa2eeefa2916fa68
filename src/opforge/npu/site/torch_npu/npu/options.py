"""Switches that programs set at import. Only those for formats have an effect here."""

from opforge.npu.device._settings import settings

__all__ = [
    "are_compatible_impl_enabled",
    "config",
    "conv",
    "get_mm_bmm_format_nd",
    "is_jit_compile_false",
    "matmul",
    "set_compile_mode",
    "set_mm_bmm_format_nd",
    "set_option",
    "use_compatible_impl",
]

_switches = settings.switches


def set_option(option: dict[str, object]) -> None:
    """Sets our switches. Other keys configure Huawei's compiler, and are accepted unread."""
    if not isinstance(option, dict):
        raise TypeError(f"option must be a dict, but got {type(option).__name__}")
    known = {key: value for key, value in option.items() if key in _switches}
    for key, value in known.items():
        if value not in ("enable", "disable"):
            raise ValueError(f"{key} must be 'enable' or 'disable', but got {value!r}")
    _switches.update({key: value == "enable" for key, value in known.items()})


def _switch(key: str) -> property:
    return property(lambda _: _switches[key], lambda _, on: _switches.update({key: bool(on)}))


class _Config:
    allow_internal_format = _switch("ALLOW_INTERNAL_FORMAT")


class _Matmul:
    allow_hf32 = _switch("ALLOW_MATMUL_HF32")


class _Conv:
    allow_hf32 = _switch("ALLOW_CONV_HF32")


config, matmul, conv = _Config(), _Matmul(), _Conv()


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _switches["MM_BMM_ND_ENABLE"] = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _switches["MM_BMM_ND_ENABLE"]


def set_compile_mode(jit_compile: bool = False) -> None:
    _switches["jitCompile"] = bool(jit_compile)


def is_jit_compile_false() -> bool:
    return not _switches["jitCompile"]


def use_compatible_impl(is_enable: bool) -> None:
    _switches["COMPATIBLE_IMPL"] = bool(is_enable)


def are_compatible_impl_enabled() -> bool:
    return _switches["COMPATIBLE_IMPL"]
