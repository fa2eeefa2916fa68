def freeze(model):
    return model
