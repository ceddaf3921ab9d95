library(testthat)
library(garfieldr)

test_check("garfieldr")
