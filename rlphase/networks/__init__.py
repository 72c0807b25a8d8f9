"""Networks, and the building blocks for them."""

from rlphase.networks._adapters import as_network, unwrap
from rlphase.networks._batch_renorm import BatchRenorm
from rlphase.networks._blocks import MLP, NestMap, NoisyDense
from rlphase.networks._convolutional import NatureCNN
from rlphase.networks._network import Network

__all__ = ["MLP", "BatchRenorm", "NatureCNN", "NestMap", "Network", "NoisyDense", "as_network", "unwrap"]
