"""For wrappers that are written for a matrix of rows."""

import functools


def any_rank(wrapper):
    """Flattens the first argument's leading axes, and gives them back to the result."""

    @functools.wraps(wrapper)
    def flattening(x, *arguments, **keywords):
        if x.dim() == 2:
            return wrapper(x, *arguments, **keywords)
        y = wrapper(x.reshape(-1, x.shape[-1]), *arguments, **keywords)
        return y.reshape((*x.shape[:-1], *y.shape[1:]))

    return flattening
