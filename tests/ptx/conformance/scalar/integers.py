"""Instructions on integers and bits."""

from tests.ptx.conformance.scalar.kernels import assembly, instruction, kernel, same_type, spell


def _arithmetic():
    for bits in (16, 32, 64):
        one, both = f"i{bits} ", f"{{u,s}}{bits}"
        yield kernel(f"add_{bits}", one * 2, same_type(2, *spell(f"{{add,sub,min,max}}.{both}")))
        yield kernel(f"mul_{bits}", one * 2, same_type(2, *spell(f"mul.{{lo,hi}}.{both}")))
        yield kernel(f"mad_{bits}", one * 3, same_type(3, *spell(f"{{mad.lo,mad.hi,sad}}.{both}")))
        yield kernel(f"div_{bits}", one * 2, same_type(2, *spell(f"{{div,rem}}.{both}")))
        yield kernel(f"sign_{bits}", one, same_type(1, *spell(f"{{abs.s,neg.s,not.b,cnot.b}}{bits}")))
    for bits in (16, 32):
        narrow, wide = f"b{bits}", f"b{2 * bits}"
        steps = [instruction(each, wide, narrow, narrow) for each in spell(f"mul.wide.{{u,s}}{bits}")]
        steps += [instruction(each, wide, narrow, narrow, wide) for each in spell(f"mad.wide.{{u,s}}{bits}")]
        yield kernel(f"wide_{bits}", f"i{bits} i{bits} i{2 * bits}", steps)
    yield kernel("add_sat", "i32 i32", same_type(2, *spell("{add.sat,sub.sat,min.relu,max.relu}.s32")))
    yield kernel("mad_sat", "i32 i32 i32", same_type(3, *spell("{mad,mad24}.hi.sat.s32")))
    yield kernel("mul24", "i32 i32", same_type(2, *spell("mul24.{lo,hi}.{u,s}32")))
    yield kernel("mad24", "i32 i32 i32", same_type(3, *spell("mad24.{lo,hi}.{u,s}32")))
    pairs = spell("{add,min,max}.{u,s}16x2") + spell("{min,max}.relu.s16x2")
    yield kernel("pairs", "i16x2 i16x2", same_type(2, *pairs))
    yield kernel("dp4a", "i8x4 i8x4 i32", same_type(3, *spell("dp4a.{u,s}32.{u,s}32")))
    yield kernel("dp2a", "i16x2 i8x4 i32", same_type(3, *spell("dp2a.{lo,hi}.{u,s}32.{u,s}32")))


def _carries():
    for type in ("u32", "s32", "u64", "s64"):

        def chain(*texts, type=type):
            return assembly("; ".join(text.replace("T", type) for text in texts), *[type] * 5)

        kinds, temporary = f"i{type[1:]} " * 4, ".reg .T t"
        sums = [
            chain(temporary, f"{first}.cc.T t, %1, %2", f"{second}.T %0, %3, %4")
            for first in ("add", "sub")
            for second in ("addc", "subc")
        ]
        sums += [
            chain(temporary, f"{name}.cc.T t, %3, %4", f"{name}c.cc.T t, %1, %2", f"{name}c.T %0, t, 0")
            for name in ("add", "sub")
        ]
        yield kernel(f"carry_{type}", kinds, sums)
        products = [
            chain(
                temporary,
                f"mad.{first}.cc.T t, %1, %2, %3",
                f"madc.{second}.cc.T t, %1, %4, t",
                "addc.T %0, t, 0",
            )
            for first, second in (("lo", "hi"), ("hi", "lo"))
        ]
        products.append(chain(temporary, "add.cc.T t, %3, %4", "madc.hi.T %0, %1, %2, t"))
        yield kernel(f"carry_mad_{type}", kinds, products)


def _bits():
    for bits in (16, 32, 64):
        raw, one = f"b{bits}", f"i{bits} "
        yield kernel(f"logic_{bits}", one * 2, same_type(2, *spell(f"{{and,or,xor}}.{raw}")))
        shifts = spell(f"{{shl.b,shr.b,shr.u,shr.s}}{bits}")
        yield kernel(f"shift_{bits}", one + "count", [instruction(each, raw, raw, "u32") for each in shifts])
        if bits == 16:
            continue
        counts = spell(f"{{popc,clz}}.{raw}") + spell(f"bfind{{,.shiftamt}}.{{u,s}}{bits}")
        steps = [instruction(each, "u32", raw) for each in counts] + same_type(1, f"brev.{raw}")
        yield kernel(f"count_{bits}", one, steps)
        steps = [instruction(f"bfe.{kind}{bits}", raw, raw, "u32", "u32") for kind in "us"]
        yield kernel(f"bfe_{bits}", one + "count count", steps)
        yield kernel(
            f"bfi_{bits}", one * 2 + "count count", [instruction(f"bfi.{raw}", raw, raw, raw, "u32", "u32")]
        )
    yield kernel(
        "predicates", "i32 i32", same_type(2, *spell("{and,or,xor}.pred")) + same_type(1, "not.pred")
    )
    yield kernel("shf", "i32 i32 count", same_type(3, *spell("shf.{l,r}.{wrap,clamp}.b32")))
    modes = spell("prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}")
    yield kernel("prmt", "i8x4 i8x4 i32", [instruction(each, *["b32"] * 4) for each in modes])
    tables = [f"lop3.b32 %0, %1, %2, %3, {table}" for table in (0, 0x1A, 0x80, 0x96, 0xCA, 0xEA, 0xFF)]
    tables += [
        f".reg .pred p, q; setp.lt.s32 q, %3, 0; lop3.{name}.b32 %0|p, %1, %2, %3, 0x40, q; @p not.b32 %0, %0"
        for name in ("and", "or")
    ]
    yield kernel("lop3", "i32 i32 i32", [assembly(text, *["b32"] * 4) for text in tables])
    yield kernel("szext", "i32 count", same_type(2, *spell("szext.{wrap,clamp}.{u,s}32")))
    yield kernel("bmsk", "count count", same_type(2, *spell("bmsk.{wrap,clamp}.b32")))
    yield kernel("fns", "i32 place offset", same_type(3, "fns.b32"))


def _comparisons():
    for bits in (16, 32, 64):
        raw, one = f"b{bits}", f"i{bits} "
        tests = spell(f"setp.{{eq,ne}}.{raw}") + spell(f"setp.{{lt,le,gt,ge}}.{{u,s}}{bits}")
        tests += spell(f"setp.{{lo,ls,hi,hs}}.u{bits}")
        yield kernel(f"setp_{bits}", one * 2, [instruction(each, "pred|pred", raw, raw) for each in tests])
        steps = [
            instruction(each, "pred|pred", raw, raw, "pred")
            for each in spell(f"setp.lt.{{and,or,xor}}.s{bits}")
        ]
        steps += [instruction(each, "b32", raw, raw) for each in spell(f"set.ge.{{u32,s32,f32}}.s{bits}")]
        steps += [instruction(each, "b16", raw, raw) for each in spell(f"set.lt.{{f16,bf16}}.u{bits}")]
        steps += [instruction(f"set.ne.xor.u32.{raw}", "b32", raw, raw, "pred")]
        steps += [
            instruction(f"selp.{raw}", raw, raw, raw, "pred"),
            instruction(f"slct.{raw}.s32", raw, raw, raw, "s32"),
        ]
        yield kernel(f"select_{bits}", one * 2 + "i32", steps)


def _video():
    def steps(*patterns):
        return [assembly(text.replace(";", ","), *["b32"] * 4) for each in patterns for text in spell(each)]

    signs = "{u32.u32.u32,s32.s32.s32,u32.s32.u32,s32.u32.s32}"
    for name in ("vadd", "vsub", "vabsdiff", "vmin", "vmax"):
        yield kernel(
            name,
            "i32 i32 i32",
            steps(
                f"{name}.{signs} %0; %1; %2",
                f"{name}.s32.s32.s32.sat %0; %1{{,.b2}}; %2",
                f"{name}.{{u32.u32.u32,s32.s32.s32}}.add %0; %1.b1; %2.h1; %3",
                f"{name}.{{u32,s32}}.s32.s32 %0.{{b2,h0}}; %1.h0; %2.b3; %3",
            ),
        )
    for name in ("vshl", "vshr"):
        patterns = (
            f"{name}.{{u32.u32,s32.s32}}.u32.{{clamp,wrap}} %0; %1; %2",
            f"{name}.u32.u32.u32.{{clamp,wrap}}.add %0; %1{{,.b1}}; %2; %3",
        )
        yield kernel(name, "i32 count i32", steps(*patterns))
    patterns = "vset.{u32.u32,s32.u32}.{eq,lt,ge} %0; %1; %2", "vset.s32.s32.{ne,gt}.add %0; %1.b0; %2.h1; %3"
    yield kernel("vset", "i32 i32 i32", steps(*patterns))
    for count, kind, picks in (
        (2, "i16x2", "%0.h1; %1.h21; %2.h03"),
        (4, "i8x4", "%0.b310; %1.b7150; %2.b2264"),
    ):
        for name in ("vadd", "vsub", "vavrg", "vabsdiff", "vmin", "vmax"):
            patterns = (
                f"{name}{count}.{{u32.u32.u32,s32.s32.s32}}{{,.sat,.add}} %0; %1; %2; %3",
                f"{name}{count}.u32.s32.u32{{.sat,.add}} {picks}; %3",
            )
            yield kernel(f"{name}{count}", [kind, kind, "i32"], steps(*patterns))
        patterns = (
            f"vset{count}.{{u32.u32,s32.s32}}.{{eq,ne,lt,le,gt,ge}} %0; %1; %2; %3",
            f"vset{count}.u32.s32.lt{{,.add}} {picks}; %3",
        )
        yield kernel(f"vset{count}", [kind, kind, "i32"], steps(*patterns))


CASES = [*_arithmetic(), *_carries(), *_bits(), *_comparisons(), *_video()]
