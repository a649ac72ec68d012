"""The protocols. Importing this lets specs name them."""

from phalanx._protocols.basgd import BASGD
from phalanx._protocols.central import Central
from phalanx._protocols.fedasync import FedAsync
from phalanx._protocols.fedbuff import FedBuff
from phalanx._protocols.gossip import Gossip

PROTOCOLS = BASGD, Central, FedAsync, FedBuff, Gossip
