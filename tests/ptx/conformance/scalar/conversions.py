"""`cvt`."""

from tests.ptx.conformance.scalar.kernels import assembly, instruction, kernel, spell

_INTEGERS = spell("{u,s}{8,16,32,64}")
_FLOATS = ("f16", "bf16", "f32", "f64")
_ROUNDED, _WHOLE = "{.rn,.rz,.rm,.rp}", "{.rni,.rzi,.rmi,.rpi}"


def _steps(*patterns, arity=1):
    opcodes = [each for pattern in patterns for each in spell(f"cvt{pattern}")]
    return [instruction(each, each.split(".")[-2], *[each.split(".")[-1]] * arity) for each in opcodes]


def _holds(target, source):
    wider = int(target[1:]) - int(source[1:])
    return wider >= 0 if target[0] == source[0] else target[0] == "s" and wider > 0


def _from_integers():
    for source in _INTEGERS:
        kind = f"i{max(16, int(source[1:]))}"
        patterns = [f"{'' if _holds(each, source) else '{,.sat}'}.{each}.{source}" for each in _INTEGERS]
        yield kernel(f"cvt_{source}_to_integers", kind, _steps(*patterns))
        targets = [each for each in _FLOATS if each != "bf16" or source[1:] != "8"]
        patterns = [f"{_ROUNDED}.{each}.{source}" for each in targets]
        yield kernel(f"cvt_{source}_to_floats", kind, _steps(*patterns, f".rn.sat.f32.{source}"))
    texts = spell("cvt.{s8.s32,u8.s32,s16.u32,s32.s8,u32.s16,sat.s8.s32} %0; %1")
    yield kernel(
        "cvt_wider_registers", "i32", [assembly(each.replace(";", ","), "b32", "b32") for each in texts]
    )
    steps = [instruction(f"cvt.pack.sat.{each}.s32", *["b32"] * 3) for each in ("u16", "s16")]
    steps += [instruction(each, *["b32"] * 4) for each in spell("cvt.pack.sat.{u,s}{8,4,2}.s32.b32")]
    yield kernel("cvt_pack", "i32 i32 i32", steps)


def _from_floats():
    for source in _FLOATS:
        for sign in "us":
            sizes = "{16,32,64}" if source == "bf16" else "{8,16,32,64}"
            yield kernel(f"cvt_{source}_to_{sign}", source, _steps(f"{_WHOLE}.{sign}{sizes}.{source}"))
        yield kernel(f"cvt_{source}_to_whole", source, _steps(f"{_WHOLE}.{source}.{source}"))
    yield kernel("cvt_f64_narrowed", "f64", _steps(f"{_ROUNDED}.{{f32,f16,bf16}}.f64"))
    yield kernel("cvt_f32_narrowed", "f32", _steps(f"{_ROUNDED}.{{f16,bf16}}.f32"))
    yield kernel(
        "cvt_f16_widened",
        "f16",
        _steps(".{f32,f64,f16}.f16", f"{_ROUNDED}.bf16.f16", "{.ftz,.sat}.f32.f16", ".sat.f16.f16"),
    )
    yield kernel(
        "cvt_bf16_widened", "bf16", _steps(".{f32,f64}.bf16", f"{_ROUNDED}.f16.bf16", ".ftz.f32.bf16")
    )
    yield kernel("cvt_f32_widened", "f32", _steps("{,.ftz}{,.sat}.{f32,f64}.f32"))
    patterns = (
        "{.rmi,.rpi}.ftz.{s32,u64,f32}.f32",
        "{.rn,.rp}.ftz.{f16,bf16}.f32",
        ".rn.sat.f16.f32",
        ".rzi.sat.{s32,f32}.f32",
    )
    yield kernel("cvt_f32_modified", "f32", _steps(*patterns))
    yield kernel(
        "cvt_f64_modified",
        "f64",
        _steps("{.rn,.rz,.rp}{.ftz,.sat}.f32.f64", ".sat.f64.f64", ".rn.sat.f16.f64"),
    )
    for half in ("f16", "bf16"):
        modifiers = "{.rn,.rz}{,.relu}{,.satfinite}"
        yield kernel(f"cvt_to_{half}", "f32", _steps(f"{modifiers}.{half}.f32"))
        yield kernel(f"cvt_to_{half}x2", "f32 f32", _steps(f"{modifiers}.{half}x2.f32", arity=2))
    yield kernel("cvt_to_tf32", "f32", _steps(".rna{,.satfinite}.tf32.f32", "{.rn,.rz}{,.relu}.tf32.f32"))
    for pair in ("e4m3x2", "e5m2x2"):
        yield kernel(f"cvt_f32_to_{pair}", "f32 f32", _steps(f".rn.satfinite{{,.relu}}.{pair}.f32", arity=2))
        yield kernel(f"cvt_f16x2_to_{pair}", "f16x2", _steps(f".rn.satfinite{{,.relu}}.{pair}.f16x2"))
        yield kernel(f"cvt_from_{pair}", "i16", _steps(f".rn{{,.relu}}.f16x2.{pair}"))


CASES = [*_from_integers(), *_from_floats()]
