"""Every case there is."""

from . import layouts, modules, operators, optimizers
from .seeding import adjust_databases


def all_cases():
    adjust_databases()
    return [
        case for database in (operators, modules, optimizers, layouts) for case in database.cases()
    ]
