from . import attacks as attacks
from .api.attack import attack as attack
from .api.evaluate import evaluate as evaluate
from .api.result import Result as Result
from .api.run import Run as Run
from .api.run import open_run as open_run
from .core.budget import Budget as Budget
from .core.errors import BudgetError as BudgetError
from .core.errors import InputError as InputError
from .core.preprocessing import Preprocessing as Preprocessing
from .data.loading import load_data as load_data
from .models.loading import load_model as load_model
from .report.page import write_report as write_report
from .runs.analysis.localise import localise as localise
from .runs.export import export as export
from .runs.verify import verify as verify
from .search.search import Search as Search
from .training.classifier.train import train_classifier as train_classifier
from .training.generator.train import train_generator as train_generator
from .workflows.hardening import harden as harden
from .workflows.papers.fsaa.jobs import plan_fsaa as plan_fsaa
from .workflows.papers.plan import Plan as Plan
from .workflows.papers.saif.jobs import plan_saif as plan_saif

__version__: str
