export PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
date +%T
timeout 60 python -m pytest --card -q -n 16 --tb=short tests/card/test_loops.py > $OUT/smoke.log 2>/dev/null; [ $? = 124 ] && { cat $OUT/smoke.log; exit; }
timeout 230 python -m pytest --card --ignore tests/card/test_loops.py -q -n 16 --dist worksteal --tb=short --timeout 100 --timeout-method thread > $OUT/tests.log 2>/dev/null; grep -E "^(FAILED|ERROR)|passed|failed" $OUT/smoke.log $OUT/tests.log -h | cut -c1-170 | tail -40
date +%T
timeout 70 python scratch/scan.py q fa f8 > $OUT/scan.log 2>&1
date +%T
timeout 100 python bench/card fp8 grouped paged attention int4 host > $OUT/bench.log 2>&1; tail -3 $OUT/bench.log
date +%T
