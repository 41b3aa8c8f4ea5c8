"""The built-in plugins. They register as a stranger's do, by reference, and are imported on first use."""

from dgpath import Register, hookimpl


def _register_all(register: Register, package: str, **classes: str) -> None:
    for name, class_name in classes.items():
        register(f"{__name__}.{package}.{name}:{class_name}", name)


@hookimpl
def register_algorithms(register: Register) -> None:
    _register_all(
        register,
        "algorithms",
        erm="ERM",
        masf="MASF",
        coral="CORAL",
        mmd="MMD",
        dann="DANN",
        irm="IRM",
        vrex="VREx",
        groupdro="GroupDRO",
        mixup="Mixup",
        mldg="MLDG",
        fish="Fish",
        fishr="Fishr",
        sd="SpectralDecoupling",
        swad="SWAD",
        recommended="Recommended",
        rmdl="RMDL",
        logistic="Logistic",
        knn="NearestNeighbours",
        svm="SVM",
        tree="DecisionTree",
        forest="RandomForest",
    )


@hookimpl
def register_backbones(register: Register) -> None:
    _register_all(register, "backbones", alexnet="AlexNet", timm="Timm", cnn3="ThreeLayerCNN")
    register(f"{__name__}.backbones.resnet:ResNet18", "resnet18")
    register(f"{__name__}.backbones.resnet:ResNet50", "resnet50")


@hookimpl
def register_samplers(register: Register) -> None:
    _register_all(register, "samplers", otsu="Otsu", random="RandomSubset", autoencoder="AutoencoderFilter")


@hookimpl
def register_alignment_losses(register: Register) -> None:
    _register_all(register, "alignment", symmetric_kl="SymmetricKL", coral="CoralLoss", mmd="MMDLoss")


@hookimpl
def register_metric_losses(register: Register) -> None:
    _register_all(register, "metric", triplet="SemiHardTriplet", contrastive="Contrastive", supcon="SupCon")


@hookimpl
def register_transforms(register: Register) -> None:
    _register_all(
        register,
        "transforms",
        flips="Flips",
        hed="HED",
        randstainna="RandStainNA",
        jitter="ColourJitter",
        macenko="Macenko",
        reinhard="Reinhard",
        balance="ColourBalance",
    )


@hookimpl
def register_aggregators(register: Register) -> None:
    _register_all(
        register, "aggregators", mean="MeanSoftmax", confident="Confident", majority="Majority", abmil="ABMIL"
    )


@hookimpl
def register_datasets(register: Register) -> None:
    _register_all(register, "datasets", demo="Demo", camelyon17="Camelyon17")
    register(f"{__name__}.datasets.tcga_rcc:TcgaRcc", "tcga-rcc")
