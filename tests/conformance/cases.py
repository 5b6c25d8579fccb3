"""Every case there is."""

from . import modules, operators, optimizers


def all_cases():
    return [case for database in (operators, modules, optimizers) for case in database.cases()]
