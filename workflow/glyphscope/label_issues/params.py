"""Thresholds of the label check and of junk detection.

Each comment gives the unit, the meaning and the origin. "Heuristic" marks a value that was set by
hand and has no derivation. docs/label-noise.md describes the method.
"""

# Decisions
MIN_REPORTED_PROBABILITY = 0.8  # posterior from which a label is reported as wrong; heuristic
CORRECTION_PROBABILITY = 0.5  # posterior probability above which a label is replaced; Bayes rule

# Neighbor graph
NEIGHBOR_COUNT = 32  # neighbors per image; heuristic
KERNEL_GAMMA = 0.5  # per total feature variance; heuristic
RIDGE_PENALTY = 0.3  # relative to a kernel diagonal of 1, high because labels are noisy; heuristic
# Groups. With fewer, excluding an image's group removes too much of the dataset; heuristic.
MIN_EXCLUDED_GROUP_COUNT = 10
MAX_CLASS_FRACTION = 0.75  # fraction of a class above which a group is not excluded; heuristic
# Rows. Consecutive rows with the same label often come from one sheet or video; heuristic.
MAX_RUN_GAP = 3
MIN_RUN_ENRICHMENT = 3  # ratio to the chance rate of a nearest neighbor in the same run; heuristic
MAX_VOTE_SCALE_RANK = 10  # rank of the neighbor whose distance scales the votes; heuristic
VOTE_DECAY = 3  # nats per scaled squared distance; heuristic
MAX_UPWEIGHTED_CLASS_SIZE = 20  # images; votes of smaller classes have more weight; heuristic

# Candidate classes
PROPOSED_CLASS_COUNT = 3  # classes per image from the ridge scores and each recogniser; heuristic
VOTED_CLASS_COUNT = 2  # classes per image from the neighbor vote; heuristic
VOTE_SMOOTHING = 0.05  # vote fraction added before the logarithm; heuristic
PROBABILITY_FLOOR = 1e-7  # probability added before the logarithm; about float32's epsilon

# Detection of in-sample predictions
MIN_OPPOSING_VOTE = 0.85  # vote fraction for the baseline's class that rejects a label; heuristic
MIN_REJECTED_LABEL_COUNT = 8  # labels; heuristic
MIN_IN_SAMPLE_ERROR_REDUCTION = 10  # ratio of the baseline's error rate to the tested; heuristic
MAX_IN_SAMPLE_REJECTED_ERROR = 0.25  # error rate on the rejected labels; heuristic

# Noise model
MAX_FIT_SIZE = 10_000  # images; limits the run time; heuristic
NOISE_RATE_BOUNDS = 1e-6, 0.9  # fractions of the labels; heuristic
INITIAL_NOISE_RATE = 0.02  # fraction of the labels; heuristic
PRIOR_WEIGHT_SUM = 5  # nats per unit of scaled evidence, over all predictors; heuristic
WEIGHT_PRIOR_PRECISION = 0.3  # per squared scaled weight; regularises small datasets; heuristic
BIAS_PRIOR_PRECISION = 1.0  # per squared nat; heuristic
# Fraction of background errors that go to a similar class, and not a random one; heuristic.
SIMILAR_CLASS_FRACTION = 0.5
SIMILAR_CLASS_TEMPERATURE = 2.0  # softmax temperature of class similarity; heuristic
# The anchors are the MAX_ANCHOR_FRACTION * exp(-ANCHOR_DECAY * misclassification rate) of the
# images with the largest margins. All three were tuned on MNIST, KMNIST, notMNIST, Hijja, Chars74K.
MAX_ANCHOR_FRACTION = 0.5  # fraction of the images
ANCHOR_DECAY = 4.0  # per unit of misclassification rate
ANCHOR_WEIGHT = 30.0  # observations per anchor
# The top 1 / this of the images by margin give the rate of wrong labels; heuristic.
ANCHOR_BASELINE_DIVISOR = 5
INTERVAL_ANCHOR_SCALES = 0.6, 1.4  # factors on the anchor count that the interval covers; heuristic

# Expectation maximisation
SELF_TRAINING_ROUNDS = 3  # iterations; heuristic
MAX_CLEANING_ROUNDS = 6  # iterations; heuristic
CLEANING_TOLERANCE = 0.02  # change per iteration, as a fraction of the wrong labels; heuristic
# Wrong labels are not counted if MAX_DISPUTED_FRACTION of the high-margin images are disputed.
MAX_DISPUTED_FRACTION = 0.4  # fraction of those images; heuristic
HIGH_MARGIN_QUANTILE = 0.75  # quantile of the margins; heuristic
MIN_UNTIED_MARGIN = 1e-3  # nats; a smaller margin is a tie and counts as disputed; heuristic

# `shape` is retrained on cleaned labels if it has fitted enough of the suspected labels.
MIN_LEARNT_PROBABILITY = 0.05  # out-of-fold probability of a suspected label; heuristic
MIN_LEARNT_FRACTION = 0.05  # fraction of the suspected labels; heuristic
MIN_LEARNT_COUNT = 3  # labels; heuristic

# Class pairs
MIN_CELL_COUNT = 5  # images in a cell of the confident joint; heuristic
MAX_TESTED_CELL_COUNT = 500  # cells; limits the run time; heuristic
CLASS_MARGIN_QUANTILE = 0.3  # of a class's margins; images above it give the rates; heuristic
MIN_TRANSITION_RATE = 0.05  # fraction of the true class; heuristic
# Fraction of the true class. Above it, the images would define the class of their label.
MAX_TRANSITION_RATE = 0.5
# Ratio of a transition rate to the misclassification rate; measured: Hijja's cells reach 0.6.
MIN_RATE_OVER_MISCLASSIFICATION = 0.75
MAX_P_VALUE = 0.002  # family-wise, with a Bonferroni correction over all cells; heuristic
# Ridge score. Errors are scattered over their true class, so the score of the wrong label is about
# the transition rate. A higher score indicates a cluster: a variant form of that label; heuristic.
MAX_SCORE_OVER_RATE = 0.15
MIN_PAIR_GROUP_COUNT = 3  # groups; errors in fewer are specific to those groups; heuristic
MIN_SEPARATION = 0.6  # difference of two classes' ridge scores over their sum; heuristic
SEPARATION_SMOOTHING = 0.1  # ridge score added to that sum; heuristic
MIN_CONFUSED_FRACTION = 0.2  # fraction of one label of a confusable pair; heuristic
MAX_CONFUSABLE_ACCURACY = 0.7  # balanced accuracy within the pair, where chance is 0.5; heuristic

# Row lags
MAX_LAG = 5  # rows; heuristic
MAX_SEGMENT_COUNT = 20  # row ranges; limits the run time; heuristic
MIN_LAG_LOG_ODDS = 8.0  # nats above the log of the number of row ranges tested; heuristic
LAG_RATE = 0.999  # fraction of a detected range's labels that are lagged; heuristic
LAG_ACCURACY_BOUNDS = 0.7, 0.9  # accuracy assumed for the log odds of a match; heuristic
LAG_ROW_PENALTY = 0.01  # nats per row; excludes uninformative rows from a range; heuristic
MIN_LAG_Z_SCORE = 6.0  # standard deviations of a range's match count above chance; heuristic
MIN_RELATIVE_MATCH = 0.75  # ratio of a range's accuracy to the whole dataset's; heuristic
AGREEMENT_NEIGHBOR_COUNT = 3  # neighbors per image that measure label agreement; heuristic
MIN_CYCLIC_AGREEMENT = 0.95  # ratio of agreements at which a common lag is removed; heuristic

# Group mappings
MAPPING_RATE = 0.95  # fraction of a member group's images that follow the mapping; heuristic
MIN_PROPOSING_IMAGE_COUNT = 3  # images in one group; heuristic
MIN_SHIFTED_CLASS_COUNT = 3  # classes in one group; 1 is a relabelling and 2 may be a swap
MAX_PROPOSAL_COUNT = 30  # offsets, and class pairs; limits the run time; heuristic
MIN_MAPPING_LOG_ODDS = 5.0  # nats above the log of the number of groups times mappings; heuristic
MIN_MEMBER_LOG_ODDS = 1.0  # nats, for another group once a mapping is accepted; heuristic
MEMBERSHIP_ROUNDS = 3  # iterations; heuristic
MIN_NULL_NOISE_RATE = 0.01  # fraction of the labels under the null hypothesis; heuristic
# Images. Errors on one group's images of one class are correlated, so n of them have an effective
# sample size of at most sqrt(n * this); heuristic.
INDEPENDENT_IMAGES_PER_CELL = 2

# Junk
MIN_SOLID_INK_FRACTION = 0.97  # fraction of the pixels; heuristic
MIN_BLOB_INK_FRACTION = 0.7  # fraction of the pixels in a glyph such as a full stop; heuristic
MAX_SPECKLE_RATE = 0.3  # foreground-background transitions per pixel; heuristic
MAX_SPECKLE_RATIO = 2  # ratio to the reference's median speckle rate; heuristic
MIN_SMOOTHNESS_RATIO = 0.3  # ratio to the reference's median smoothness; heuristic
MIN_RECOGNISED_MARGIN = 3  # nats; images with a smaller margin are tested for noise; heuristic
