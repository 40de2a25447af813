class Fault(Exception):
    """The kernel did something that the ISA leaves undefined, or that the executor does not know."""


def require(condition, message):
    if not condition:
        raise Fault(message)
