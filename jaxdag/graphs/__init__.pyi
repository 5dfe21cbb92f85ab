from .generators import erdos_renyi as erdos_renyi
from .generators import scale_free as scale_free
from .generators import simulate as simulate
