# Derived from the values below:
#   optimizer: Muon, momentum 0.9, weight decay 0.0005, gradients clipped at 10
#   batch: 6, 1 batch a step, {self.batches:,} an epoch, {console.count(self.epochs, 'epoch')}
#   learning rate: 0.004 after 1 batch of warm-up, along {shape} to {hyp.lr0 * hyp.lrf:.3g}
#   mosaic: 50% of samples in the first 1 epoch
#   averaging: decay 0, built up over 2 steps
#   loss gains: box 0.15, obj 0.03, cls 0.05625
format: 1
base: hyp.scratch-low.yaml
optimizer: Muon
lr0: 0.004
lrf: 0.05
momentum: 0.9
weight_decay: 0.0005
nominal_batch: 0
clip_norm: 10.0
warmup_epochs: 1.0
warmup_momentum: 0.9
warmup_bias_lr: 0.0
ema_decay: 0.9999
ema_ramp: 2000.0
norm_batches: 8
fit_to_run: true
label_smoothing: 0.0
box: 0.05
cls: 0.5
cls_pw: 1.0
obj: 1.0
obj_pw: 1.0
anchor_t: 4.0
anchors: 0.0
fl_gamma: 0.0
free_box: 7.5
free_cls: 0.5
free_dfl: 1.5
hsv_h: 0.015
hsv_s: 0.7
hsv_v: 0.4
degrees: 0.0
translate: 0.1
scale: 0.3
shear: 0.0
perspective: 0.0
flipud: 0.0
fliplr: 0.5
mosaic: 0.5
mixup: 0.0
close_mosaic: 10
copy_paste: 0.0
iou_t: 0.2
