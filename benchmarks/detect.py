"""detect.py against Ultralytics, on a folder and on a video: whole commands, which draw and save what they find.

    python benchmarks/detect.py --peer PATH_TO_ITS_VENV

The model is a yolov8n that the peer writes, with random weights unless --weights names a checkpoint that both read.
The confidence is chosen so that an image has about as many boxes as one of COCO's has objects.
"""

import argparse
import itertools
import os
import shutil
import time
from pathlib import Path

import common
import cv2
import numpy as np
from contestants import Boxwright, Ultralytics

from boxwright import models
from boxwright.utils.system import console

PHOTOS = sorted((common.SHARED / "data" / "coco-sample" / "val2017").glob("*.jpg"))
BOXES = 7
VIDEO_SIZE = (1280, 720)
FRAMES_A_SCENE = 30
# With BatchNorm's first statistics, a random network's outputs would fade to one constant.
WRITE_RANDOM_MODEL = """
import sys, cv2, numpy, torch
from ultralytics import YOLO
torch.manual_seed(0)
model = YOLO("yolov8n.yaml")
for module in model.model.modules():
    if isinstance(module, torch.nn.BatchNorm2d):
        module.momentum = 1.0
photos = numpy.stack([cv2.resize(cv2.imread(path), (320, 320)) for path in sys.argv[2:]])
with torch.no_grad():
    model.model.train()(torch.from_numpy(photos).permute(0, 3, 1, 2) / 255)
model.save(sys.argv[1])
"""


def write_folder(folder, count):
    folder.mkdir()
    for number, photo in zip(range(count), itertools.cycle(PHOTOS)):
        shutil.copyfile(photo, folder / f"{number:05}.jpg")
    return folder


def write_video(path, count):
    """A camera that pans over one photo after another."""
    width, height = VIDEO_SIZE
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, VIDEO_SIZE)
    for number in range(count):
        scene, step = divmod(number, FRAMES_A_SCENE)
        if step == 0:
            photo = cv2.resize(cv2.imread(str(PHOTOS[scene % len(PHOTOS)])), (width + 2 * FRAMES_A_SCENE, height))
        writer.write(photo[:, 2 * step : 2 * step + width])
    writer.release()
    return path


def usual_confidence(weights, imgsz):
    with console.muted():
        results = models.load(weights, imgsz=imgsz)(PHOTOS, conf=0)
    scores = np.sort(np.concatenate([result.scores for result in results]))
    return float(scores[-BOXES * len(PHOTOS)])


def seconds(contestant, command):
    """By the clock, and of CPU time. The latter is what compares on a busy machine, with OMP_NUM_THREADS=1."""
    started, before = time.perf_counter(), os.times()
    list(contestant.lines(command))
    return time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=lambda path: Path(path).absolute(), help="by default this environment")
    parser.add_argument("--weights", type=lambda path: Path(path).absolute())
    parser.add_argument("--conf", type=float)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--images", type=int, default=500, help="in the folder, and frames in the video")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    with common.scratch() as root:
        ours, peer = Boxwright(options.device), Ultralytics(options.device, options.peer, root / "peer")
        weights = options.weights or root / "yolov8n-random.pt"
        if not options.weights:
            list(peer.lines([peer.python, "-c", WRITE_RANDOM_MODEL, weights, *PHOTOS[:8]]))
        conf = options.conf or usual_confidence(weights, options.imgsz)

        def race(source):
            alike = {"source": source, "imgsz": options.imgsz, "conf": conf, "iou": 0.45, "project": root / "runs"}
            our_seconds = seconds(ours, ours.command("detect", weights=weights, **alike))
            return our_seconds, seconds(peer, peer.command("predict", model=weights, **alike))

        def row(title, our_times, peer_times):
            pairs = zip(our_times, peer_times, strict=True)
            return title, *(f"{own:.1f} against {other:.1f}: {other / own:.2f} times as fast" for own, other in pairs)

        def rows():
            start_up = race(PHOTOS[0])
            yield row("one image: start-up", *start_up)
            sources = {
                f"{options.images} photos": write_folder(root / "photos", options.images),
                f"{options.images} frames of 720p": write_video(root / "video.mp4", options.images),
            }
            for title, source in sources.items():
                whole = race(source)
                yield row(title, *whole)
                yield row("the same, less start-up", *np.subtract(whole, start_up))

        common.show(["Source", f"Seconds, against Ultralytics {peer.version()}", "Seconds of CPU time"], rows())


if __name__ == "__main__":
    main()
