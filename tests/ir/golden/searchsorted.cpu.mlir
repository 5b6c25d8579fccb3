func.func @main(%in0: tensor<32xf32>, %in1: tensor<2xf32>) -> (tensor<2xi64>) {
  %v0 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %v1 = "stablehlo.broadcast_in_dim"(%v0) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<2xi32>)
  %v2 = "stablehlo.constant"() {value = dense<32> : tensor<i32>} : () -> (tensor<i32>)
  %v3 = "stablehlo.broadcast_in_dim"(%v2) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<2xi32>)
  %v4 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %v5, %v6, %v7 = "stablehlo.while"(%v1, %v3, %v4) ({
  ^bb0(%v8: tensor<2xi32>, %v9: tensor<2xi32>, %v10: tensor<i32>):
  %v11 = "stablehlo.constant"() {value = dense<6> : tensor<i32>} : () -> (tensor<i32>)
  %v12 = "stablehlo.compare"(%v10, %v11) {comparison_direction = #stablehlo<comparison_direction LT>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<i32>, tensor<i32>) -> (tensor<i1>)
  "stablehlo.return"(%v12) : (tensor<i1>) -> ()
  }, {
  ^bb0(%v13: tensor<2xi32>, %v14: tensor<2xi32>, %v15: tensor<i32>):
  %v16 = "stablehlo.subtract"(%v14, %v13) : (tensor<2xi32>, tensor<2xi32>) -> (tensor<2xi32>)
  %v17 = "stablehlo.constant"() {value = dense<1> : tensor<i32>} : () -> (tensor<i32>)
  %v18 = "stablehlo.broadcast_in_dim"(%v17) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<2xi32>)
  %v19 = "stablehlo.shift_right_arithmetic"(%v16, %v18) : (tensor<2xi32>, tensor<2xi32>) -> (tensor<2xi32>)
  %v20 = "stablehlo.add"(%v13, %v19) : (tensor<2xi32>, tensor<2xi32>) -> (tensor<2xi32>)
  %v21 = "stablehlo.reshape"(%v20) : (tensor<2xi32>) -> (tensor<2x1xi32>)
  %v22 = "stablehlo.gather"(%in0, %v21) {dimension_numbers = #stablehlo.gather<offset_dims = [], collapsed_slice_dims = [0], operand_batching_dims = [], start_indices_batching_dims = [], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1>} : (tensor<32xf32>, tensor<2x1xi32>) -> (tensor<2xf32>)
  %v23 = "stablehlo.compare"(%v22, %in1) {comparison_direction = #stablehlo<comparison_direction GE>} : (tensor<2xf32>, tensor<2xf32>) -> (tensor<2xi1>)
  %v24 = "stablehlo.compare"(%v13, %v14) {comparison_direction = #stablehlo<comparison_direction EQ>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<2xi32>, tensor<2xi32>) -> (tensor<2xi1>)
  %v25 = "stablehlo.or"(%v24, %v23) : (tensor<2xi1>, tensor<2xi1>) -> (tensor<2xi1>)
  %v26 = "stablehlo.constant"() {value = dense<1> : tensor<i32>} : () -> (tensor<i32>)
  %v27 = "stablehlo.broadcast_in_dim"(%v26) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<2xi32>)
  %v28 = "stablehlo.add"(%v20, %v27) : (tensor<2xi32>, tensor<2xi32>) -> (tensor<2xi32>)
  %v29 = "stablehlo.select"(%v25, %v13, %v28) : (tensor<2xi1>, tensor<2xi32>, tensor<2xi32>) -> (tensor<2xi32>)
  %v30 = "stablehlo.select"(%v25, %v20, %v14) : (tensor<2xi1>, tensor<2xi32>, tensor<2xi32>) -> (tensor<2xi32>)
  %v31 = "stablehlo.constant"() {value = dense<1> : tensor<i32>} : () -> (tensor<i32>)
  %v32 = "stablehlo.add"(%v15, %v31) : (tensor<i32>, tensor<i32>) -> (tensor<i32>)
  "stablehlo.return"(%v29, %v30, %v32) : (tensor<2xi32>, tensor<2xi32>, tensor<i32>) -> ()
  }) : (tensor<2xi32>, tensor<2xi32>, tensor<i32>) -> (tensor<2xi32>, tensor<2xi32>, tensor<i32>)
  %v33 = "stablehlo.convert"(%v5) : (tensor<2xi32>) -> (tensor<2xi64>)
  return %v33 : tensor<2xi64>
}
