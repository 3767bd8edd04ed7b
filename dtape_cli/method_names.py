"""The built-in methods, in the order of the tables. Help and reports read this list, so it needs no torch."""

METHODS = {  # each with its module in dtape_cli.methods, and its class
    "source": "source:Frozen",
    "bn": "bn:Bn",
    "dda": "dda:DdaEnsemble",
    "tent": "tent:Tent",
    "eata": "eata:Eata",
    "sar": "sar:Sar",
    "deyo": "deyo:Deyo",
    "roid": "roid:Roid",
    "adacontrast": "adacontrast:AdaContrast",
    "cotta": "cotta:Cotta",
    "rotta": "rotta:Rotta",
    "rmt": "rmt:Rmt",
    "bn-ensemble": "bn_ensemble:BnEnsemble",
    "dtape": "dtape:Dtape",
    "plus-direct": "plus.method:PlusDirect",
    "dtape-plus": "plus.method:DtapePlus",
}
