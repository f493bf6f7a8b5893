"""A recogniser as a class: a support vector machine on the pixels."""

from sklearn.svm import SVC


def rows(images):
    return images.reshape(len(images), -1) / 255


class Recogniser:
    def __init__(self, penalty=1):
        self.machine = SVC(C=penalty)

    def fit(self, images, labels):
        self.machine.fit(rows(images), labels)

    def predict(self, images):
        return self.machine.predict(rows(images))
