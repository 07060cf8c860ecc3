"""How PTX spells the enum members that several instruction families take."""

from ..enums.nvvm import MemScopeKind, SharedSpace

SCOPE = {MemScopeKind.CTA: "cta", MemScopeKind.CLUSTER: "cluster", MemScopeKind.GPU: "gpu", MemScopeKind.SYS: "sys"}
SHARED = {SharedSpace.shared_cta: "shared::cta", SharedSpace.shared_cluster: "shared::cluster"}
