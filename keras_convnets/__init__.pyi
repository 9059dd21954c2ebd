# The public names, and their modules. `__init__.py` reads this list, and so do type checkers.
from .api.check import check as check
from .api.evaluation import compare as compare
from .api.evaluation import evaluate as evaluate
from .api.export import export as export
from .api.labelling import suggest as suggest
from .api.opening import load_model as load_model
from .api.opening import open_predictor as open_predictor
from .api.prediction import explain as explain
from .api.prediction import extract_features as extract_features
from .api.prediction import predict as predict
from .api.training import train as train
from .core.console import set_quiet as set_quiet
from .core.errors import ImageError as ImageError
from .core.errors import UserError as UserError
from .data.images.decoding import read_image as read_image
from .models.description import class_names as class_names
from .models.description import with_classes as with_classes
from .models.googlenet import GoogLeNet as GoogLeNet
from .models.googlenet import inception_block as inception_block
from .models.rewrites import strip_aux_heads as strip_aux_heads
from .models.rewrites import to_fully_convolutional as to_fully_convolutional
from .models.vgg import VGG as VGG
from .models.vgg import VGG11 as VGG11
from .models.vgg import VGG13 as VGG13
from .models.vgg import VGG16 as VGG16
from .models.vgg import VGG19 as VGG19
from .models.vgg import preinitialize as preinitialize
from .training.tuning.search import tune as tune

__version__: str
