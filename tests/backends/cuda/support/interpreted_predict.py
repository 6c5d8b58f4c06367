"""predict.py on a simulated card. Needs TRITON_INTERPRET=1."""

import runpy

from tests.backends.cuda.support.serving import simulate_the_card
from tokenmill.entrypoints.cog.schema import predictor_file

simulate_the_card()
Predictor = runpy.run_path(str(predictor_file()))["Predictor"]
