from functools import wraps


def wrap(owner, name, wrapper, *first):
    """Sends a function of a class, a module or one object through `wrapper`, after `first` and itself."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments, **options):
        return wrapper(*first, original, *arguments, **options)

    setattr(owner, name, wrapped)
