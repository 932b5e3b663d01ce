from .adam import AdamOptimizerStep as AdamOptimizerStep
