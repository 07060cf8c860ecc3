"""The descriptors that tensor-core and TMA instructions read, with the rules of the PTX ISA and the driver."""
