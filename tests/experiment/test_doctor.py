import pytest

from accel_opt.experiment import doctor
from tests import ranks

pytestmark = pytest.mark.graphless


def test_a_sound_installation_passes_with_a_real_all_reduce():
    status, output = ranks.run(None, "-m", "accel_opt", "doctor")
    assert status == 0 and output.count("ok  ") == 6 and "2 ranks sum a vector" in output, output


def test_each_fault_is_named_with_its_mend():
    faults = {"ACCEL_OPT_GRAPH": "theano", "JAX_PLATFORMS": "abacus", "MPI4PY_LIBMPI": "/nowhere/libmpi.so"}
    status, output = ranks.run(None, "-m", "accel_opt", "doctor", **faults)
    assert status == 1 and output.count("FAILED") == output.count("Fix:") == 3, output
    assert "'theano'" in output and "abacus" in output and "extra `mpich`" in output


def test_a_launcher_of_another_vendor_is_found_out():
    passed, message = doctor._apart(doctor.check_all_reduce, ["env", "OMPI_COMM_WORLD_SIZE=2"])
    assert not passed and "MPI sees a job of size 1" in message
