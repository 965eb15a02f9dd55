import sys

from jax_fa4._cli import main

sys.exit(main(sys.argv[1:]))
