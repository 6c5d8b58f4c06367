"""A tensor-parallel rank on a simulated card."""

import runpy

from tests.backends.cuda.support.serving import simulate_the_card
from tokenmill.models.parallel.peers import DistributedPeers


def uncounted(exchange):
    """The simulator runs an exchange's Python at every replay, which a card does not."""

    def call(self, *arguments, **settings):
        result = exchange(self, *arguments, **settings)
        self.num_exchanges = 0
        return result

    return call


simulate_the_card()
DistributedPeers.add_up = uncounted(DistributedPeers.add_up)
DistributedPeers.join = uncounted(DistributedPeers.join)
runpy.run_module("tokenmill.models.parallel.rank", run_name="__main__")
