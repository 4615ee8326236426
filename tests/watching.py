"""A pass that changes nothing, and notes each module that is compiled."""

import apir


class Watch(apir.Pass):
    """Later passes change the module, so `note(module)` can take what is wanted of it at this point."""

    name = "watch"

    def __init__(self, note=None):
        self.note, self.seen = note, []

    def run(self, module):
        self.seen.append(self.note(module) if self.note else module)

    def before(self, name):
        return apir.default_passes().insert_before(name, self)

    def after(self, name):
        return apir.default_passes().insert_after(name, self)
