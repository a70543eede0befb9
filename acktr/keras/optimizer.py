import functools, itertools
import keras
from acktr.keras.engine import Engine, Recipe
from acktr.runtime.replacing import replacing


class KFAC(keras.optimizers.Optimizer):
    def __init__(self, model, learning_rate=0.1, distribution=None, **options):
        super().__init__(learning_rate=learning_rate)
        self._recipe = Recipe(distribution, options)
        self._engine = None
        model.make_train_function = functools.partial(_make_train_function, model)

    def _backend_update_step(self, grads, trainable_variables, learning_rate):
        self._engine.descend(zip(grads, trainable_variables))


def _make_train_function(model, force=False):
    self = model.optimizer
    if model.train_function is not None: return
    step = model.train_step
    model.train_step = lambda data: self._engine.train_step(step, data)
    type(model).make_train_function(model)
    del model.train_step
    inner = model.train_function

    def train(iterator):
        data = next(iterator)
        if self._engine is None:
            self._engine = Engine(model, self._recipe, lambda: self.learning_rate)
            self._engine.start(data)
        if not self._engine.optimizer.iterations.numpy():
            self._engine.match_targets(data)
        self._engine.observe(data)
        return inner([data])

    model.train_function = train
