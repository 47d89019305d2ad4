run_dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}  # a sweep makes a folder a job inside it
cache_dir: null  # $CITE_CACHE, or else the user's cache folder
cache_storage: float16  # uint8 halves the size; none encodes photos every time
seed: 0
init_from: null  # a saved model to fine-tune
logger: csv  # tensorboard or wandb, besides the CSV log
plugins: []  # modules that register your own components

dataset:
  images: null  # the photos' folder, if it is not where the layout puts it
  skip_missing: false
  skip_unreadable: false
  train_photos: null  # train on a seeded sample of this many photos
  train_fraction: 1.0  # or on this share of them
  seed: 0  # for that sample, and for a split that the files do not give

detector:
  model: google/owlvit-base-patch32
  revision: null
  precision: auto  # float32, bfloat16 or int8
detector_baseline: true  # score the untrained detector beside a model of another recipe

# The paper's settings differ by data set; these are Flickr30K's. Its rate is raised by default.
paper:
  K: 4
  boxes: 200
  spatial: 5
  batch_size: 200
  lr: 3.0e-4
  published_lr: 5.0e-5
  l1: 5.0e-5

sampling:
  positive_iou: 0.6
  negative_iou: 0.3
  fallback_iou: 0.4
  negatives: 2
  add_truth: true

optim:
  schedule: paper
  lr: ${paper.lr}
  backbone_lr: 0.0  # above 0, the region backbone is fine-tuned at this rate
  batch_size: ${paper.batch_size}
  average: 0.0  # validate and save a moving average of the weights, over about so many epochs
  patience: 5
  min_gain: 0.0005

# Add any other option of Lightning's Trainer with a plus: +trainer.max_time=00:01:00:00
trainer:
  accelerator: auto
  devices: 1  # several, or a list of GPUs; torchrun and srun set it themselves
  precision: auto  # 32-true or bf16-mixed
  max_epochs: null  # left to the schedule
  max_steps: -1
  limit_train_batches: null
  limit_val_batches: null
  gradient_clip_val: null

hydra:
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
    subdir: ${job_folder:}  # named after the job's settings, so that a rerun finds it
  output_subdir: null  # Hydra would write there before a finished run could be refused
  job:
    chdir: false
