"""Settings for faulty_layer.c."""


def redefined(name, body):
    return {"FAULT_PRELUDE": f"#undef {name}\n#define {name}{body}\n"}


def scaled(name, factor, when="1"):
    """Wrong by a factor. The built-in is reached through a function, since it may be a macro."""
    types = [f"float{width}" for width in ("", 2, 4, 8, 16)]
    helpers = "".join(
        f"static {t} __attribute__((overloadable)) bad_{name}({t} x) "
        f"{{ return {name}(x) * (({when}) ? ({t})({factor}f) : ({t})(1)); }}\n"
        for t in types
    )
    return {"FAULT_PRELUDE": helpers + redefined(name, f"(x) bad_{name}(x)")["FAULT_PRELUDE"]}


SQRT = scaled("sqrt", 1.004)
GPU = {"FAULT_POSE_AS_GPU": "1"}
BAD_FABS = redefined("fabs", "(x) ((x) * 1.004f)")  # Gingham has no version of its own.
