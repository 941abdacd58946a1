from functools import wraps
from unittest.mock import patch


def wrap(owner, name, wrapper, *first):
    """Sends a function of a class, a module or one object through `wrapper`, after `first` and itself."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments, **options):
        return wrapper(*first, original, *arguments, **options)

    setattr(owner, name, wrapped)


def around(owner, name, wrapper):
    """Wraps a function only inside a `with` block."""
    stock = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments, **options: wrapper(stock, *arguments, **options))
