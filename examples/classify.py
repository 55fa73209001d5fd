"""Image classification. Run: abreast serve examples/classify.py

curl http://127.0.0.1:8000/v1/functions/classify --data-binary @photo.jpg
"""

import io

from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification, ConvNextImageProcessorPil

from abreast_server import Service

MODEL = "microsoft/resnet-50"

service = Service()
processor = ConvNextImageProcessorPil.from_pretrained(MODEL)
resnet = AutoModelForImageClassification.from_pretrained(MODEL).eval()

blank = io.BytesIO()
Image.new("RGB", (224, 224)).save(blank, "PNG")


def decode(image):
    photo = Image.open(io.BytesIO(image), formats=["JPEG", "PNG", "WEBP"])
    upright = ImageOps.exif_transpose(photo).convert("RGB")  # a phone saves its photos on their side
    return processor(upright, return_tensors="pt").pixel_values[0]


def top_five(probabilities):
    best = probabilities.topk(5)
    return [{"label": resnet.config.id2label[int(n)], "score": float(p)} for p, n in zip(*best, strict=True)]


@service.function(example=blank.getvalue(), preprocess=decode, postprocess=top_five)
def classify(pixels):
    """The five likeliest ImageNet labels for a JPEG, PNG or WebP photo."""
    return resnet(pixels[None]).logits[0].softmax(-1)
